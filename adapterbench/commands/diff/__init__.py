"""`diff`: what changed between two sets of stored results.

Start with `diff` in `analysis.py`. It takes each experiment's two results from `pairing.py`, judges
their overheads, and asks `regressions.py` what else got worse. `view.py` shows the answer.
"""
