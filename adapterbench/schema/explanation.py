"""The parts of the result format that `explain` and `serving` add."""

from typing import Literal

from adapterbench.schema.sections import Interval, OutputDifference, Overhead, Section, Verdict

MERGED, BASE_DTYPE, DORA_CACHED, COMPILED = "merged", "base_dtype", "dora_cached", "compiled"
REMEDIES = (MERGED, BASE_DTYPE, DORA_CACHED, COMPILED)
MERGED_IN_PLACE = "merged_in_place"
OPERATIONS = ("load", "switch", "hot_swap", "merge", "unmerge")
Bound = Literal["dispatch", "arithmetic", "both"]


def arm_with(adapters: int) -> str:
    """The name of the arm that has this many adapters loaded."""
    return "adapter" if adapters == 1 else f"{adapters}_loaded"


class Part(Section):
    """Of an overhead, in percent of the base's time."""

    overhead_pct: float
    overhead_ci_pct: Interval | None = None
    share: float | None = None
    modules: int | None = None


class Split(Overhead):
    attributed: Part | None = None
    unattributed: Part | None = None
    by_module_type: dict[str, Part] = {}
    by_layer: dict[str, Part] = {}


class Counts(Section):
    operator_calls: float | None = None
    flops: float | None = None
    bytes: float | None = None
    casts: float | None = None
    rebuilt_bytes: float | None = None
    rebuilt_flops: float | None = None


class Operator(Section):
    calls: float
    time: float


class PhaseSplit(Split):
    bound: Bound | None = None
    arithmetic_share: float | None = None
    base_per_step: Counts = Counts()
    extra_per_step: Counts = Counts()
    extra_per_unit: Counts = Counts()
    casts: dict[str, float] = {}
    largest_rebuilt: list[int] | None = None
    operators: dict[str, Operator] = {}


class Remedy(Section):
    skipped: str | None = None
    gain_pct: float | None = None
    gain_ci_pct: Interval | None = None
    verdict: Verdict | None = None
    left: Overhead | None = None
    output: OutputDifference | None = None


class Explanation(Section):
    modules: Literal["adapted", "base"] | None = None
    total: Split = Split()
    phases: dict[str, PhaseSplit] = {}
    remedies: dict[str, Remedy] = {}
    trace: str | None = None


class Duration(Section):
    skipped: str | None = None
    time: float | None = None
    time_ci: Interval | None = None
    times: list[float] = []


class BreakEven(Section):
    """In the task's unit. `high` is None where merging may save nothing."""

    volume: float
    low: float | None = None
    high: float | None = None


class AdapterCountFigures(Overhead):
    """With this many adapters loaded, and one active."""

    adapters: int
    skipped: str | None = None
    decode: Overhead | None = None
    size_per_adapter_mb: float | None = None
    ram_per_adapter_mb: float | None = None
    accelerator_per_adapter_mb: float | None = None
    operations: dict[str, Duration] = {}
    merge_pays_from: BreakEven | None = None
    merge_and_unmerge_pay_from: BreakEven | None = None


class Merging(Section):
    skipped: str | None = None
    saved_time: float | None = None
    saved_time_ci: Interval | None = None


class MixedBatch(Overhead):
    """Against a uniform batch."""

    skipped: str | None = None
    rows: int | None = None
    adapters: int | None = None
    category: str | None = None
    uniform_time: float | None = None
    mixed_time: float | None = None
    phases: dict[str, Overhead] = {}
    against_alone: OutputDifference | None = None
    against_uniform: OutputDifference | None = None


class Serving(Section):
    loaded: list[AdapterCountFigures] = []
    merging: Merging = Merging()
    mixed_batch: MixedBatch = MixedBatch()
