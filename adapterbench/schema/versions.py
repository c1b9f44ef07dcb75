"""The sections that `versions` and `bisect` add to a result."""

from typing import Literal

from adapterbench.schema.generation import StepCounts
from adapterbench.schema.sections import IntervalParts, OutputDifference, Section
from adapterbench.stats.estimate import Interval, Verdict

Aspect = Literal["time", "output", "memory"]


class PeftVersion(Section):
    name: str
    version: str | None = None
    commit: str | None = None
    dirty: bool = False
    content: str | None = None


class TimeChange(Section):
    """The change in time from the old PEFT to the new one."""

    change_pct: float | None = None
    change_ci_pct: Interval | None = None
    verdict: Verdict | None = None
    old_time: float | None = None
    new_time: float | None = None


class PeakChange(Section):
    old_mb: float
    new_mb: float
    change_pct: float
    changed: bool


class ExperimentChange(TimeChange):
    name: str
    model_id: str | None = None
    skipped: str | None = None
    error: str | None = None
    bad_input: bool = False
    new_failure: str | None = None
    regression: bool = False
    reasons: list[str] = []
    outputs_equal: bool | None = None
    gradients_equal: bool | None = None
    outputs: dict[str, OutputDifference] = {}
    change_parts: IntervalParts | None = None
    phases: dict[str, TimeChange] = {}
    operations: dict[str, TimeChange] = {}
    peak_memory: PeakChange | None = None
    counts: dict[str, dict[str, StepCounts]] = {}
    generations: int = 0
    timed_s: float = 0.0
    warnings: list[str] = []


class Versions(Section):
    old: PeftVersion
    new: PeftVersion
    threshold: float
    regressions: int = 0
    comparisons: int = 0
    experiments: list[ExperimentChange] = []
    unaffected: list[str] = []
    not_run: list[str] = []


class Commit(Section):
    commit: str
    subject: str


class BisectStep(ExperimentChange):
    commit: str
    subject: str
    against: str
    role: Literal["ends", "search", "confirmation"]
    outcome: Literal["good", "bad", "skip"]


class Bisection(TimeChange):
    """The change is that across `commit`."""

    good: str
    bad: str
    by: Aspect | None = None
    also_differs: list[Aspect] = []
    commit: str | None = None
    subject: str | None = None
    reason: str | None = None
    range: list[Commit] = []
    steps: list[BisectStep] = []
