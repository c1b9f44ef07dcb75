"""`compare`: times several adapters of one base in one lockstep, and says which to choose.

Each adapter is an arm, and the first that could be built is the reference for the others. Start
at `command.py`, which gets the arms from `adapters.py`. They run as those of a plain run do. Then
`analysis.py` works out the figures, `advice.py` chooses, and `view.py` shows both.
"""
