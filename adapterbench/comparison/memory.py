"""An arm's peak memory against its base's, and how much of a difference may be chance."""

from typing import NamedTuple

from adapterbench.analysis.ram import ram_resolution
from adapterbench.schema.generation import ArmResult
from adapterbench.schema.result import Result
from adapterbench.stats.samples import BASE


class ExtraMemory(NamedTuple):
    """An arm's peak, its excess over the base's, and how much may be chance, all in MiB."""

    kind: str
    peak: float
    extra: float
    resolution: float

    @property
    def is_clear(self) -> bool:
        """Whether `extra` is more than chance, and does not round to zero."""
        return abs(self.extra) > max(self.resolution, 0.5)


def memory_over_base(result: Result, name: str) -> ExtraMemory | None:
    """Returns an arm's peak against the base of the same run, since that varies between runs."""
    arm = result.generation_info.arms.get(name, ArmResult())
    base = result.generation_info.arms.get(BASE, ArmResult())
    if arm.peak_accelerator_memory_mb and base.peak_accelerator_memory_mb:
        return ExtraMemory(
            kind="GPU memory",
            peak=arm.peak_accelerator_memory_mb,
            extra=arm.peak_accelerator_memory_mb - base.peak_accelerator_memory_mb,
            resolution=0,
        )
    if arm.peak_ram_memory_mb and base.peak_ram_memory_mb:
        return ExtraMemory(
            kind="RAM",
            peak=arm.peak_ram_memory_mb,
            extra=arm.peak_ram_memory_mb - base.peak_ram_memory_mb,
            resolution=ram_resolution(result, name),
        )
    return None
