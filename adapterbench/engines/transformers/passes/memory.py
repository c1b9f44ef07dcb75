"""Measures memory in this process, by arm and by stage. `isolation.py` chooses the process.

An arm runs alone, and is billed for what it would need alone.
"""

import gc
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from adapterbench.engines.transformers.arms import Arm
from adapterbench.engines.transformers.passes.highwater import HighWater, read, read_at_rest
from adapterbench.engines.transformers.tensors import size_in_bytes, tensors_of, unique
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.events import MemoryRead, Peak, Progress, Report, Staged
from adapterbench.schema.generation import Stage
from adapterbench.stats.estimate import significant
from adapterbench.stats.samples import BASE, DECODE
from adapterbench.worker.devices import Device
from adapterbench.worker.timing.countdown import countdown
from adapterbench.worker.timing.turns import AfterEachStep, Request, Requests


def measure_memory(
    arms: Sequence[Arm], requests: Requests, device: Device, report: Report
) -> float:
    """Reports each arm's peak on the largest input of each category.

    Returns the seconds that these runs would take at their full length.
    """
    largest = [max(group, key=lambda request: request.size) for group in requests.values()]
    # Libraries keep the scratch space of their largest call, so the small inputs go first.
    largest.sort(key=lambda request: request.size)
    foreign = {arm.name: _held_by_others(arm, arms) for arm in arms}
    kept_ram: Counter[str] = Counter()
    kept_device: Counter[str] = Counter()
    seconds_left = countdown(len(largest) * len(arms))
    seconds = 0.0
    gc.collect()
    # Frozen objects are not walked again, which makes the collections below instant.
    gc.freeze()
    try:
        before = read_at_rest(device)
        for request in largest:
            for arm in arms:
                report(Progress("memory", next(seconds_left)))
                with HighWater(device) as water:
                    seconds += _run_in_laps(arm, request, water)
                peak = water.peak
                if request is largest[-1]:
                    log_memory(f"{arm.spec.own_name}_generation", device, report, arm.spec.member)
                others_ram, others_device = foreign[arm.name]
                others_ram += _left_by_others(kept_ram, arm)
                others_device += _left_by_others(kept_device, arm)
                ram, allocated, reserved = peak.in_mib(others_ram, others_device)
                by_phase = {
                    phase: lap.in_mib(others_ram, others_device)[:2]
                    for phase, lap in water.by_lap.items()
                }
                report(
                    Peak(
                        arm=arm.name,
                        category=request.category,
                        ram=ram,
                        process_ram=peak.in_mib()[0],
                        allocated=allocated,
                        reserved=reserved,
                        by_phase=by_phase,
                    )
                )
                after = read_at_rest(device)
                kept_ram[arm.name] += after.ram - before.ram
                kept_device[arm.name] += (after.allocated or 0) - (before.allocated or 0)
                before = after
    finally:
        gc.unfreeze()
    return seconds


def _run_in_laps(arm: Arm, request: Request, water: HighWater) -> float:
    """Runs a request with a lap for each step, and returns the seconds of a full-length run.

    Each token that a shortened request leaves out is taken to last as long as its last step.
    """
    ends = [time.perf_counter()]
    phases: list[str] = []

    def lap(phase: str) -> None:
        water.lap(phase)
        ends.append(time.perf_counter())
        phases.append(phase)

    arm.job(request)(AfterEachStep(lap))
    left_out = request.load.params.get("max_new_tokens", 1) - 1 - phases.count(DECODE)
    return ends[-1] - ends[0] + float(left_out) * (ends[-1] - ends[-2])


def _held_by_others(arm: Arm, arms: Sequence[Arm]) -> tuple[int, int]:
    """Returns the bytes of RAM and of accelerator memory in weights that only other arms use."""
    used = unique(tensors_of(arm.model))
    everything = unique(tensor for other in arms for tensor in tensors_of(other.model))
    foreign = [tensor for place, tensor in everything.items() if place not in used]
    in_ram = size_in_bytes(tensor for tensor in foreign if tensor.device.type == "cpu")
    return in_ram, size_in_bytes(foreign) - in_ram


def _left_by_others(kept: Counter[str], arm: Arm) -> int:
    """Returns the bytes that the runs of other arms have left behind.

    The base's do not count. It runs first, so what it keeps is the libraries' set-up, which every
    arm needs.
    """
    return sum(max(size, 0) for name, size in kept.items() if name not in (BASE, arm.name))


def log_memory(stage: str, device: Device, report: Report, member: str | None = None) -> None:
    report(MemoryRead(read(device).as_log(stage), member))


def report_loading(experiment: Experiment, report: Report) -> None:
    """Reports the stage of reading the inputs, which the parent did before the worker started."""
    if experiment.loading:
        seconds, peak = experiment.loading
        stage = Stage(time=significant(seconds), volume=experiment.input_count, unit="samples")
        stage.peak_ram_memory_mb = round(peak, 1)
        report(Staged("load_dataset", stage))


@contextmanager
def staged(name: str, unit: str, device: Device, report: Report) -> Iterator[Stage]:
    """Reports the time and peak memory of its body as a stage. The body sets the `volume`."""
    stage = Stage(unit=unit)
    with HighWater(device) as water:
        started = time.perf_counter()
        yield stage
        device.synchronize()
        stage.time = significant(time.perf_counter() - started)
    stage.peak_ram_memory_mb, stage.peak_accelerator_memory_mb, _ = water.peak.in_mib()
    report(Staged(name, stage))
