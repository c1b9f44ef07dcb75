"""An engine runs the models. Each is a folder here, whose `__init__.py` holds its `ENGINE`.

`transformers/` runs them in the worker itself, `llama_cpp/` in a server that it starts, and
`endpoint/` in a server that the user names. `servers/` is no engine, but what those two share.
Start at `Engine` in `experiment/engine.py`, the base class of all three.
"""
