"""How exact a peak of RAM is. docs/performance.md has the evidence for these shares."""

from adapterbench.schema.generation import ArmResult
from adapterbench.schema.result import Result
from adapterbench.stats.samples import BASE

_OF_THE_PEAK = {"own process": 0.03, "subtraction": 0.1, None: 0.1}
# Quantizing leaves the heap full of holes, and each call unpacks a layer into one of them.
_OF_A_QUANTIZED_PEAK = 0.12
# Freed activations leave holes too, which differ from one process to the next.
_OF_THE_WORK = 0.5


def least_resolution(method: str | None, peak: float, quantized: bool) -> int:
    return round(peak * max(_OF_THE_PEAK[method], _OF_A_QUANTIZED_PEAK if quantized else 0))


def ram_resolution(result: Result, *names: str) -> float:
    """MiB by which the peak RAM of these arms, and of the base, may be off by chance."""
    info, weights = result.generation_info, result.meta_info.model_size.base_model_size_mb or 0
    arms = [info.arms.get(name, ArmResult()) for name in (BASE, *names)]
    peak = max((arm.peak_ram_memory_mb or 0) - _own_weights(arm) for arm in arms)
    logs = {log.stage: log.ram_mb for log in info.memory.memory_logs}
    # Weights that are mapped from their file count in the log only once they have been read.
    work = peak - max(logs.get("base_model_loaded", peak), logs.get("start", 0) + weights)
    least = info.memory.ram_resolution_mb or least_resolution(None, peak, quantized=False)
    return round(max(least, _OF_THE_WORK * work))


def _own_weights(arm: ArmResult) -> float:
    return arm.adapter.size_mb if arm.adapter else 0
