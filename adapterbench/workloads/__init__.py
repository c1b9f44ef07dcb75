"""One file per task: load the model, prepare the inputs, run them and mark each step."""

from adapterbench.devices import Device
from adapterbench.experiment import Experiment
from adapterbench.workloads.interface import Workload
from adapterbench.workloads.text_generation import TextGeneration

WORKLOADS: dict[str, type[Workload]] = {"text-generation": TextGeneration}


def load_workload(experiment: Experiment, device: Device) -> Workload:
    return WORKLOADS[experiment.settings.task](experiment, device)
