"""An engine runs the models. Each is a folder here, whose `__init__.py` holds its `ENGINE`.

`transformers/` runs them in the worker itself, `llama_cpp/` and `vllm/` in a server that they
start, and `endpoint/` in a server that the user names. Start at `Engine` in
`experiment/engine.py`, the base class of all four.

Two folders are no engines. `servers/` is what the last three share, and `verifying/` checks that a
server or a folder runs the model that was trained.
"""
