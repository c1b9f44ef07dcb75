"""`bisect`: the commit of PEFT that changed the time, the memory or the output.

Those three are the "aspects", and the commits `--good` and `--bad` are the "ends". Each step
compares two commits as `versions` does. Start at `search.py`: `history.py` chooses its commits,
and `criteria.py` marks them as good or bad.
"""
