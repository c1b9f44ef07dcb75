"""An engine runs the models. Each is a folder here, and `servers/` is what two of them share."""
