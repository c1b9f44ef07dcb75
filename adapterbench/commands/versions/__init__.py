"""`versions`: what a change to PEFT did to each experiment's time, memory and output.

The old and the new copy of PEFT are the two "sides". One worker imports both, and builds an arm
with each. The arms are timed in lockstep: they take turns, so that noise falls on both alike.

Start at `command.py`. In the parent process, `sources.py` makes the copies, `suite.py` shares out
the time, `pairing.py` starts the workers, and `analysis.py` judges what they report. The worker
starts at `passes.py`. `bisect` is built on this folder.
"""
