"""An engine runs the arms. Each is one folder here, and one line in `experiment/engines.py`."""
