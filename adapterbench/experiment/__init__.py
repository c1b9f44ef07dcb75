"""Turns a folder into a validated `Experiment`. Nothing here imports torch.

An experiment is a base model, usually an adapter, and the settings and inputs to measure them with.
An arm is one of the models that it compares. A suite is a folder that holds experiments below
`experiments/`, with their default settings and their results. A study is a command with arms of its
own, such as `compare`.

Start at `experiment.py` for what an experiment holds, and at `inspect_folder` in `loading.py` for
how one is read.
"""
