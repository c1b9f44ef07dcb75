"""An arm's peak memory against its base's, and how much of a difference may be chance."""

from typing import NamedTuple

from adapterbench.schema.generation import ArmResult
from adapterbench.schema.result import Result
from adapterbench.stats.samples import BASE

# Of the peak, where a result does not say how exact its method is.
_UNKNOWN_METHOD = 0.1
# Freed activations leave holes in the heap, which differ from one process to the next. They come to
# up to this share of the RAM that the work took. docs/performance.md has the evidence.
_HOLES = 0.5


class ExtraMemory(NamedTuple):
    """In MiB."""

    kind: str
    peak: float
    extra: float
    resolution: float

    @property
    def is_clear(self) -> bool:
        """Whether `extra` is more than chance, and more than rounds to nothing."""
        return abs(self.extra) > max(self.resolution, 0.5)


def memory_over_base(result: Result, name: str) -> ExtraMemory | None:
    """Against the same run's base, whose own peak differs from run to run."""
    arm, base = (result.generation_info.arms.get(key, ArmResult()) for key in (name, BASE))
    if (peak := arm.peak_accelerator_memory_mb) and base.peak_accelerator_memory_mb:
        return ExtraMemory("GPU memory", peak, peak - base.peak_accelerator_memory_mb, 0)
    if (peak := arm.peak_ram_memory_mb) and base.peak_ram_memory_mb:
        resolution = ram_resolution(result, name)
        return ExtraMemory("RAM", peak, peak - base.peak_ram_memory_mb, resolution)
    return None


def ram_resolution(result: Result, *names: str) -> float:
    """MiB by which the peak RAM of these arms, and of the base, may be off by chance."""
    info, weights = result.generation_info, result.meta_info.model_size.base_model_size_mb or 0
    arms = [info.arms.get(name, ArmResult()) for name in (BASE, *names)]
    peak = max((arm.peak_ram_memory_mb or 0) - _own_weights(arm) for arm in arms)
    logs = {log.stage: log.ram_mb for log in info.memory.memory_logs}
    # Weights that are mapped from their file count in the log only once they have been read.
    work = peak - max(logs.get("base_model_loaded", peak), logs.get("start", 0) + weights)
    return round(max(info.memory.ram_resolution_mb or _UNKNOWN_METHOD * peak, _HOLES * work))


def _own_weights(arm: ArmResult) -> float:
    return arm.adapter.size_mb if arm.adapter else 0
