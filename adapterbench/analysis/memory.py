"""Peak memory against the base's, how exact it is, and what a GPU needs beyond the tensors."""

from typing import NamedTuple

from adapterbench.files import MIB
from adapterbench.schema.generation import ArmResult
from adapterbench.schema.result import Result
from adapterbench.stats.samples import BASE

# A peak of RAM may be off by this share of itself, by the method that measured it.
_SHARE_OF_PEAK = {"own process": 0.03, "subtraction": 0.1, None: 0.1}
# Each call of a quantized layer unpacks it into the heap, where the holes differ by process.
_SHARE_OF_QUANTIZED_PEAK = 0.12
# Freed activations leave holes too, which differ from one process to the next.
_SHARE_OF_WORKING_MEMORY = 0.5

# PEFT's published peaks of reserved memory lie 5% to 10% above the tensors.
RESERVE_SHARE = 0.12
# The context, with the kernels that cuBLAS and cuDNN load. It is assumed, and was not measured.
CONTEXT_BYTES = 600 * MIB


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


def least_resolution(method: str | None, peak: float, quantized: bool) -> int:
    """Returns the MiB by which a peak may be off, given the method that measured it."""
    share = _SHARE_OF_PEAK[method]
    if quantized:
        share = max(share, _SHARE_OF_QUANTIZED_PEAK)
    return round(peak * share)


def ram_resolution(result: Result, *names: str) -> float:
    """Returns the MiB by which the peak RAM of these arms and the base may be off by chance."""
    info = result.generation_info
    weights = result.meta_info.model_size.base_model_size_mb or 0
    arms = [info.arms.get(name, ArmResult()) for name in (BASE, *names)]
    peak = max((arm.peak_ram_memory_mb or 0) - _own_weights(arm) for arm in arms)
    logs = {log.stage: log.ram_mb for log in info.memory.memory_logs}
    # Weights that are mapped from their file count in the log only once they have been read.
    loaded = max(logs.get("base_model_loaded", peak), logs.get("start", 0) + weights)
    working_memory = peak - loaded
    least = info.memory.ram_resolution_mb or least_resolution(
        method=None, peak=peak, quantized=False
    )
    return round(max(least, _SHARE_OF_WORKING_MEMORY * working_memory))


def _own_weights(arm: ArmResult) -> float:
    return arm.adapter.size_mb if arm.adapter else 0


def on_a_card(parts: dict[str, int]) -> dict[str, int]:
    """Returns the bytes needed on a GPU: these parts, the allocator's reserve and the context."""
    reserve = round(RESERVE_SHARE * sum(parts.values()))
    return parts | {"allocator_reserve": reserve, "context": CONTEXT_BYTES}
