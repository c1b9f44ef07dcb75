"""Pure functions, with no clock or torch, that turn samples into estimates and verdicts."""
