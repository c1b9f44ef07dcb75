"""The sections of `versions` and `bisect`."""

from typing import Literal

from adapterbench.schema.generation import StepCounts
from adapterbench.schema.sections import (
    Gated,
    IntervalParts,
    OutputDifference,
    Section,
    TimeChange,
)

Aspect = Literal["time", "output", "memory"]


class PeftVersion(Section):
    """One copy of PEFT."""

    name: str
    version: str | None = None
    commit: str | None = None
    ref: str | None = None
    """The branch or tag by which the command line named that commit."""
    dirty: bool = False
    content: str | None = None
    """A hash of its code."""


class VersionChange(TimeChange):
    """The change in time from the old PEFT to the new one."""

    old_time: float | None = None
    new_time: float | None = None


class PeakChange(Section):
    """The peak of live tensors in the first steps of the largest prompt, on both sides."""

    old_mb: float
    new_mb: float
    change_pct: float
    changed: bool


class ExperimentChange(Gated, VersionChange):
    """What a change to PEFT did to one experiment."""

    name: str
    model_id: str | None = None
    skipped: str | None = None
    error: str | None = None
    bad_input: bool = False
    new_failure: str | None = None
    """What fails with the new PEFT alone."""
    outputs_equal: bool | None = None
    """It is None if they could not be compared."""
    gradients_equal: bool | None = None
    outputs: dict[str, OutputDifference] = {}
    change_parts: IntervalParts | None = None
    phases: dict[str, VersionChange] = {}
    operations: dict[str, VersionChange] = {}
    """The changes in the time to `inject`, `load` and `merge`."""
    peak_memory: PeakChange | None = None
    counts: dict[str, dict[str, StepCounts]] = {}
    generations: int = 0
    timed_s: float = 0.0
    warnings: list[str] = []


class Versions(Section):
    """What `versions` found."""

    old: PeftVersion
    new: PeftVersion
    threshold: float
    passed: bool | None = None
    could_not_tell: list[str] = []
    regressions: int = 0
    comparisons: int = 0
    experiments: list[ExperimentChange] = []
    unaffected: list[str] = []
    """The experiments that `--affected` left out."""
    not_run: list[str] = []
    """Those that Ctrl-C left out."""


class Commit(Section):
    """A commit of PEFT."""

    commit: str
    subject: str


class BisectStep(ExperimentChange):
    """One commit, timed against another."""

    commit: str
    subject: str
    against: str
    role: Literal["ends", "search", "confirmation"]
    outcome: Literal["good", "bad", "skip"]


class Bisection(VersionChange):
    """The change is that across `commit`."""

    good: str
    bad: str
    good_ref: str | None = None
    """The branch or tag by which the command line named `good`."""
    bad_ref: str | None = None
    """The same for `bad`."""
    by: Aspect | None = None
    also_differs: list[Aspect] = []
    commit: str | None = None
    subject: str | None = None
    reason: str | None = None
    range: list[Commit] = []
    """The commits that it may be, if it could not be told."""
    steps: list[BisectStep] = []
