"""`ship`: measures each form of one adapter, says which to deploy, and can write it to a folder.

A form is a way to deploy an adapter, such as merged or in 4 bits. Start at `command.py`, which
lists the forms, and then read `conduct.py`, which starts the workers:

- `passes.py` measures the forms in PyTorch, and calls `gguf.py` for those in llama.cpp.
- `saving.py` writes a form, and `reloading.py` checks the files. `gguf.py` does both for its own.

From the workers' `events.py`, `analysis.py` works out the figures, `advice.py` chooses, and
`view.py` shows both.
"""
