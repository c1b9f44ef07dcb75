"""`fit`: predicts peak memory from the configs alone, with no weights and no GPU.

It runs the model's own code on fake tensors, which have shapes and no values (`fakes.py`). A "job"
here is what a peak is predicted for: inference, training the adapter, or training all weights
(`jobs.py`). Start at `command.py`, and then at `passes.py`, which is the worker.
"""
