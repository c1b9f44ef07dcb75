"""The measuring loop. It knows nothing of models: an arm is whatever gives it `Turns`."""
