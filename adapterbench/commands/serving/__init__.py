"""`serving`: what it costs to keep many adapters on one base, and to switch, merge and mix them.

Start at `command.py`, which plans the arms. The worker is `passes.py`: it loads the adapters with
`pool.py`, and times a batch that uses several of them with `mixing.py`. From its `events.py`,
`analysis.py` works out the figures, and `view.py` shows them.
"""
