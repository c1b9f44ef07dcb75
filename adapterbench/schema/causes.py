"""The sections of `explain` and `serving`."""

from typing import Literal

from adapterbench.schema.sections import (
    HasOverhead,
    OutputDifference,
    Overhead,
    Section,
)
from adapterbench.stats.change import Change, Interval, Verdict

Bound = Literal["dispatch", "arithmetic", "both"]


class Part(HasOverhead):
    """A part of an overhead, in percent of the base's time."""

    overhead_pct: float
    share: float | None = None
    """Its share of the whole overhead."""
    modules: int | None = None


class Split(Overhead):
    """An overhead, split by where it lies."""

    attributed: Part | None = None
    unattributed: Part | None = None
    """What lies outside the watched modules, with the noise of both passes. It can be negative."""
    by_module_type: dict[str, Part] = {}
    by_layer: dict[str, Part] = {}


class Counts(Section):
    """Counts of work, from the first steps of one input of each category."""

    operator_calls: float | None = None
    """The torch operators that are called from Python."""
    flops: float | None = None
    """Those of matrix products, convolutions and attention. Elementwise work counts as none."""
    bytes: float | None = None
    """What the operators read and write."""
    casts: float | None = None
    """The copies into another dtype."""
    rebuilt_bytes: float | None = None
    """What adapted modules compute from weights alone, which is the same in every step."""
    rebuilt_flops: float | None = None


class Operator(Section):
    """The further calls of one operator in a step, and their time."""

    calls: float
    time: float


class PhaseSplit(Split):
    """The overhead of one phase, and its cause."""

    bound: Bound | None = None
    """The cause that takes two thirds of the time or more.

    Arithmetic is the time in operators on 32,768 elements or more. The rest is dispatch.
    """
    arithmetic_share: float | None = None
    """It comes from a few steps, so read it to the nearest fifth."""
    base_per_step: Counts = Counts()
    extra_per_step: Counts = Counts()
    extra_per_unit: Counts = Counts()
    casts: dict[str, float] = {}
    largest_rebuilt: list[int] | None = None
    operators: dict[str, Operator] = {}


class Remedy(Section):
    """A way to lose the overhead, timed in lockstep with the adapter."""

    skipped: str | None = None
    gain_pct: float | None = None
    """The share of the adapter's time that it saves."""
    gain_ci_pct: Interval | None = None
    verdict: Verdict | None = None
    left: Overhead | None = None
    """The overhead that remains."""
    output: OutputDifference | None = None

    @property
    def change(self) -> Change | None:
        """The change in time against the adapter, of which the gain is the negative."""
        if self.gain_pct is None:
            return None
        if self.gain_ci_pct is None:
            return Change(-self.gain_pct)
        least, most = self.gain_ci_pct
        return Change(-self.gain_pct, (-most, -least))


class Explanation(Section):
    """What `explain` found."""

    modules: Literal["adapted", "base"] | None = None
    """Which modules were watched. Prompt learning adapts none, so there they are the base's."""
    total: Split = Split()
    phases: dict[str, PhaseSplit] = {}
    remedies: dict[str, Remedy] = {}
    trace: str | None = None
    """The file with the profiled steps, for Perfetto."""


class Duration(Section):
    """The time of an operation, as the median of six repeats. No lockstep protects it."""

    skipped: str | None = None
    time: float | None = None
    time_ci: Interval | None = None
    """A range that holds the true median 97 times in 100."""
    times: list[float] = []


class BreakEven(Section):
    """The work from which merging pays, in the task's unit. `high` is None if it may never pay."""

    volume: float
    low: float | None = None
    high: float | None = None


class AdapterCountFigures(Overhead):
    """The figures of a model that has this many adapters loaded, and one of them active."""

    adapters: int
    skipped: str | None = None
    decode: Overhead | None = None
    size_per_adapter_mb: float | None = None
    ram_per_adapter_mb: float | None = None
    accelerator_per_adapter_mb: float | None = None
    operations: dict[str, Duration] = {}
    """The times of `load`, `switch`, `hot_swap`, `merge` and `unmerge`."""
    merge_pays_from: BreakEven | None = None
    """It leaves out what merging saves in prefill, so a long prompt pays sooner."""
    merge_and_unmerge_pay_from: BreakEven | None = None


class Merging(Section):
    """The time that merging saves on each token, sample or image."""

    skipped: str | None = None
    saved_time: float | None = None
    saved_time_ci: Interval | None = None


class MixedBatch(Overhead):
    """A batch that gives each row another adapter, against one with a single adapter."""

    skipped: str | None = None
    rows: int | None = None
    adapters: int | None = None
    category: str | None = None
    uniform_time: float | None = None
    mixed_time: float | None = None
    phases: dict[str, Overhead] = {}
    against_alone: OutputDifference | None = None
    """Its outputs against those of each adapter alone, which they should equal."""
    against_uniform: OutputDifference | None = None


class Serving(Section):
    """What `serving` found."""

    loaded: list[AdapterCountFigures] = []
    merging: Merging = Merging()
    mixed_batch: MixedBatch = MixedBatch()
