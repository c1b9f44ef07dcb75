"""Turns a folder into a validated `Experiment`. Nothing here imports torch."""

from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.loading import load_defaults, load_experiment, load_one

__all__ = ["Experiment", "load_defaults", "load_experiment", "load_one"]
