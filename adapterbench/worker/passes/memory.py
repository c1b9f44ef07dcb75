"""The memory pass: each arm runs alone, and is billed only for what it would need on its own."""

import gc
import time
from collections import Counter
from collections.abc import Iterator, Sequence

from adapterbench.schema.messages import Peak, Progress, Report
from adapterbench.schema.result import MemoryLog
from adapterbench.stats.samples import BASE
from adapterbench.worker.arms import Arm
from adapterbench.worker.devices import MIB, Device
from adapterbench.worker.passes.highwater import HighWater, Reading, higher, read, read_at_rest
from adapterbench.worker.tensors import size_in_bytes, tensors_of, unique
from adapterbench.worker.workloads.interface import Requests, StepCallbacks


def log_memory(stage: str, device: Device, report: Report) -> None:
    now = read(device)
    report(
        MemoryLog(
            stage=stage,
            ram_mb=_mib(now.ram),
            accelerator_allocated_mb=_optional_mib(now.allocated),
            accelerator_reserved_mb=_optional_mib(now.reserved),
        )
    )


def measure_memory(arms: Sequence[Arm], requests: Requests, device: Device, report: Report) -> None:
    largest = [max(group, key=lambda request: request.size) for group in requests.values()]
    # Libraries keep the scratch space of their largest call, so the small inputs go first.
    largest.sort(key=lambda request: request.size)
    foreign = {arm.name: _held_by_others(arm, arms) for arm in arms}
    kept_ram: Counter[str] = Counter()
    kept_device: Counter[str] = Counter()
    seconds_left = _countdown(len(largest) * len(arms))
    gc.collect()
    # Frozen objects are not walked again, which makes the collections below instant.
    gc.freeze()
    try:
        before = read_at_rest(device)
        for request in largest:
            for arm in arms:
                report(Progress("memory", next(seconds_left)))
                with HighWater(device) as water:
                    arm.run(arm.model, request, laps := _Laps(water))
                peak = water.peak
                if request is largest[-1]:
                    log_memory(f"{arm.name}_generation", device, report)
                not_its_ram = foreign[arm.name][0] + _left_by_others(kept_ram, arm)
                not_its_device = foreign[arm.name][1] + _left_by_others(kept_device, arm)
                report(
                    Peak(
                        arm.name,
                        request.category,
                        ram=_mib(peak.ram - not_its_ram),
                        process_ram=_mib(peak.ram),
                        allocated=_optional_mib(peak.allocated, not_its_device),
                        reserved=_optional_mib(peak.reserved, not_its_device),
                        by_phase={
                            phase: (
                                _mib(own.ram - not_its_ram),
                                _optional_mib(own.allocated, not_its_device),
                            )
                            for phase, own in laps.peaks.items()
                        },
                    )
                )
                after = read_at_rest(device)
                kept_ram[arm.name] += after.ram - before.ram
                kept_device[arm.name] += (after.allocated or 0) - (before.allocated or 0)
                before = after
    finally:
        gc.unfreeze()


class _Laps(StepCallbacks):
    def __init__(self, water: HighWater) -> None:
        self._water = water
        self.peaks: dict[str, Reading] = {}

    def end_step(self, phase: str) -> None:
        self.peaks[phase] = higher(self.peaks.get(phase, Reading(0)), self._water.lap())


def _countdown(runs: int) -> Iterator[float | None]:
    started = time.monotonic()
    for done in range(runs):
        yield (time.monotonic() - started) / done * (runs - done) if done else None


def _held_by_others(arm: Arm, arms: Sequence[Arm]) -> tuple[int, int]:
    """Bytes of RAM and of accelerator memory in weights that this arm does not use."""
    own = unique(tensors_of(arm.model))
    everything = unique(tensor for other in arms for tensor in tensors_of(other.model))
    foreign = [tensor for place, tensor in everything.items() if place not in own]
    in_ram = size_in_bytes(tensor for tensor in foreign if tensor.device.type == "cpu")
    return in_ram, size_in_bytes(foreign) - in_ram


def _left_by_others(kept: Counter[str], arm: Arm) -> int:
    """The base runs first, so what it keeps is the libraries' set-up, which every arm needs."""
    return sum(max(size, 0) for name, size in kept.items() if name not in (BASE, arm.name))


def _mib(size: int) -> float:
    return round(size / MIB, 1)


def _optional_mib(size: int | None, less: int = 0) -> float | None:
    return None if size is None else _mib(size - less)
