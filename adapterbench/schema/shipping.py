"""The section that `ship` adds to a result."""

from adapterbench.schema.sections import Scores, Section
from adapterbench.stats.estimate import Interval


class ShippedForm(Scores):
    """Its changes in quality are against the adapter as it was trained."""

    name: str
    skipped: str | None = None
    against: str | None = None
    """What its overhead is against: the base, or for llama.cpp another form there."""
    fits_only_alone: bool = False
    """Whether it did not fit in memory beside the base, and so was scored but not timed."""
    overhead_pct: float | None = None
    overhead_ci_pct: Interval | None = None
    total_time: float | None = None
    size_mb: float | None = None
    peak_ram_memory_mb: float | None = None
    peak_accelerator_memory_mb: float | None = None
    shift: float | None = None
    """How far it moves the adapter's predictions, over how far the adapter moved the base's."""
    keeps_quality: bool | None = None
    fits: bool | None = None


class Shipping(Section):
    choice: str | None = None
    advice: str | None = None
    smallest: str | None = None
    memory_gib: float | None = None
    written: str | None = None
    write_error: str | None = None
    forms: list[ShippedForm] = []
