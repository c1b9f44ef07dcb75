"""The worker of `training`."""

from adapterbench.worker.passes.training import measure_training

training = measure_training
