"""`explain`: where an adapter's overhead lies, and what each remedy gains.

A remedy is a form of the adapter that may be faster, such as merged. Start at `command.py`, which
plans the arms. The worker is `passes.py`: it times the arms, and then each module that
`instrumentation.py` chooses. It counts their work with `counting.py`, and profiles their operators
with `profiling.py`. From its `events.py`, `analysis.py` works out the figures, with
`attribution.py` for each module's part, and `view.py` shows them.
"""
