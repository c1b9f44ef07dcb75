"""Reads what the models are given: prompts, data sets, images and audio.

Start at `prompts.py`, which has the shared types and reads a prompts file. For a data set,
`dataset.py` samples the rows that `rows.py` streams, once `columns.py` and `conversations.py` have
found the prompt and the answer in each. `attachments.py` reads images and audio.
"""
