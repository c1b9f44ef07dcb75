"""The section that `serving` adds to a result."""

from adapterbench.schema.sections import OutputDifference, Overhead, Section
from adapterbench.stats.estimate import Interval


class Duration(Section):
    skipped: str | None = None
    time: float | None = None
    time_ci: Interval | None = None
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
