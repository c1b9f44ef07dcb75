"""The process that loads models and measures them. It imports torch, and the parent does not.

Start at `main.py`, which runs the one job that the parent names, such as an engine's. `timing/`
is the measuring loop, `devices.py` hides the kind of hardware, `host.py` reads what the system
says of the processor, and `process.py` controls the process itself.
"""
