"""An arm's peak memory against its base's, and how much of a difference may be chance."""

from typing import NamedTuple

from adapterbench.analysis.ram import ram_resolution
from adapterbench.schema.generation import ArmResult
from adapterbench.schema.result import Result
from adapterbench.stats.samples import BASE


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
