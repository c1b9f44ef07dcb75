"""Everything loaded and ready to be measured."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from adapterbench.experiment import Experiment
from adapterbench.schema.messages import Note, Progress, Report
from adapterbench.stats.energy import Window
from adapterbench.worker.arms import Arm, Parts, build_arms
from adapterbench.worker.arms.adapter import Adapted
from adapterbench.worker.arms.sharing import checksum
from adapterbench.worker.devices import Device, open_device
from adapterbench.worker.passes.compilation import compile_arms
from adapterbench.worker.passes.lockstep import SHORTEST_TURN_S, Scheduler
from adapterbench.worker.passes.memory import log_memory
from adapterbench.worker.passes.meters import Meter, open_meter
from adapterbench.worker.passes.size import describe_models
from adapterbench.worker.passes.stages import report_loading, staged
from adapterbench.worker.tensors import count_parameters
from adapterbench.worker.workloads import idle_settings, load_workload
from adapterbench.worker.workloads.interface import Requests, Workload


@dataclass(frozen=True)
class Bench:
    workload: Workload
    arms: list[Arm]
    requests: Requests
    scheduler: Scheduler
    meter: Meter
    loading: Window
    """What the meter saw while the model loaded."""
    adapted: Adapted | None = None
    """What the arm "adapter" is made of."""
    last_took: dict[str, float] = field(default_factory=dict)
    """The base's seconds for the latest generation of each category."""

    @property
    def device(self) -> Device:
        return self.workload.device

    @property
    def prompt_counts(self) -> dict[str, int]:
        return {category: len(group) for category, group in self.requests.items()}


@contextmanager
def set_up(experiment: Experiment, report: Report, may_compile: bool = True) -> Iterator[Bench]:
    settings = experiment.settings
    for warning in experiment.warnings:
        report(Note(warning))
    device = _open_device(experiment)
    report(device.describe())
    meter = open_meter(settings.energy, device)
    log_memory("start", device, report)
    report_loading(experiment, report)

    report(Progress("load_model"))
    with staged("load_model", "parameters", device, report) as stage, meter.window() as loading:
        workload = load_workload(experiment, device)
        stage.volume = count_parameters(workload.model.parameters())
    for warning in idle_settings(workload):
        report(Note(warning))
    device.narrow_to({parameter.device for parameter in workload.model.parameters()})
    original = checksum(workload.model)
    report(device.describe())
    report(describe_models(workload))
    log_memory("base_model_loaded", device, report)

    report(Progress("build_arms"))
    parts = Parts(workload, report)
    if experiment.adapter:
        report(describe_models(workload, parts.adapted))
        log_memory("peft_model_loaded", device, report)
    arms = build_arms(parts, settings.arms, report)
    adapted = parts.adapted if any(arm.name == "adapter" for arm in arms) else None
    # An adapter that no arm uses would otherwise be billed to all of them.
    del parts
    with staged("preprocess_dataset", "samples", device, report) as stage:
        requests = workload.prepare([arm.model for arm in arms], report)
        stage.volume = sum(map(len, requests.values()))

    torch.manual_seed(settings.seed)
    # The order of turns is not seeded: repeating it would repeat its accidents in every run.
    scheduler = Scheduler(
        settings.pairing, random.Random(), device.synchronize, shortest_turn=SHORTEST_TURN_S
    )
    # Grad mode belongs to the thread, which all greenlets share, so it is set outside them.
    with torch.no_grad():
        if settings.torch_compile and may_compile:
            compile_arms(arms, requests, experiment, report)
        yield Bench(workload, arms, requests, scheduler, meter, loading, adapted)
    if checksum(workload.model) != original:
        raise RuntimeError("an arm wrote into the base's weights, so the comparison is void")


def _open_device(experiment: Experiment) -> Device:
    try:
        return open_device(experiment.settings.device, experiment.settings.num_threads)
    except LookupError as error:
        raise experiment.error("device", str(error)) from None
