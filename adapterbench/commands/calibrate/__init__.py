"""`calibrate`: how small an overhead this machine can resolve.

It times the base against a "control", which is a copy of the base, and against copies with a
"planted" cost, which is a delay of known size. Each cost should be measured as it was planted.
Start at `command.py`. `passes.py` is the worker, and `analysis.py` judges what it measured.
"""
