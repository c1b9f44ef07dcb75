"""`training`: what a training step costs, against full fine-tuning.

`command.py` plans the arms and words the conclusion. They are measured by the engine's own job,
and the figures come from `adapterbench.analysis.training`.
"""
