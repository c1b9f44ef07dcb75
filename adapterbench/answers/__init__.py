"""Marks the answers of models, scores them, and holds the scores to the user's limits.

An answer goes through three steps, which know little of each other:

1. An engine **generates** the text that plain, greedy `generate()` gives (`questions.py`).
2. The final answer is **picked** out of that text (`picking.py`).
3. It is **marked** against the expected answer by a rule (`marking.py`, `values.py`).

The worker does the first step. `grading.py` does the others in the parent, where the user's scorer
is. `scores.py` turns the marks into figures, and `gates.py` judges those.
"""
