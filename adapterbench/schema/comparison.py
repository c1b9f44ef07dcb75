"""The section that `compare` adds to a result."""

from adapterbench.schema.sections import IntervalParts, Scores, Section
from adapterbench.stats.estimate import Interval, Verdict


class Candidate(Scores):
    """The overhead is against the base. The changes and the verdict are against the reference."""

    name: str
    source: str
    method: str | None = None
    error: str | None = None
    overhead_pct: float | None = None
    overhead_ci_pct: Interval | None = None
    change_pct: float | None = None
    change_ci_pct: Interval | None = None
    verdict: Verdict | None = None
    change_parts: IntervalParts | None = None
    regression: bool = False
    reasons: list[str] = []
    """Why it is a regression, other than by its time."""
    adapter_size_mb: float | None = None
    peak_ram_memory_mb: float | None = None
    peak_accelerator_memory_mb: float | None = None
    beaten_by: list[str] = []


class Comparison(Section):
    reference: str | None = None
    choice: str | None = None
    advice: str | None = None
    threshold: float | None = None
    candidates: list[Candidate] = []
