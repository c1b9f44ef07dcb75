"""The section that `explain` adds to a result."""

from typing import Literal

from adapterbench.schema.sections import OutputDifference, Overhead, Section
from adapterbench.stats.estimate import Interval, Verdict

Bound = Literal["dispatch", "arithmetic", "both"]


class Part(Section):
    """A part of an overhead, in percent of the base's time."""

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
