"""What changed between two sets of results, with one chance in twenty of a false alarm in all."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from pydantic import Field

from adapterbench.comparison.comparability import Conditions, Mismatch, other_differences
from adapterbench.comparison.counts import CountChange, count_changes, more_work
from adapterbench.comparison.figures import estimate_of, figures_of, leading_arm, overheads
from adapterbench.comparison.gates import Limits
from adapterbench.comparison.pairing import Pair, pairs
from adapterbench.comparison.regressions import regressions_of
from adapterbench.comparison.result_sets import Entry, ResultSet
from adapterbench.comparison.staleness import Folders
from adapterbench.errors import InputError
from adapterbench.schema.generation import Quality
from adapterbench.schema.result import Result
from adapterbench.schema.run import BenchmarkStatus
from adapterbench.schema.sections import Section
from adapterbench.stats.estimate import Interval, Verdict, difference
from adapterbench.stats.verdicts import judge

Status = Literal[
    "compared",
    "not comparable",
    "too noisy",
    "failed",
    "mended",
    "unchanged",
    "added",
    "removed",
    "stale",
    "unreadable",
]
_NOT_JUDGED = ("not comparable", "too noisy", "failed", "removed", "stale", "unreadable")


class ArmChange(Section):
    old_pct: float | None = None
    old_ci_pct: Interval | None = None
    new_pct: float | None = None
    new_ci_pct: Interval | None = None
    change_points: float | None = None
    change_ci_points: Interval | None = None
    verdict: Verdict | None = None
    regression: bool = False
    reasons: list[str] = Field(default_factory=list)
    """Why it is a regression, other than by its overhead."""
    figures: dict[str, tuple[float | None, float | None]] = Field(default_factory=dict)
    """Memory, size and quality: old and new."""
    counts: list[CountChange] = Field(default_factory=list)


class Change(Section):
    name: str
    status: Status
    regression: bool = False
    error: str | None = None
    arms: dict[str, ArmChange] = Field(default_factory=dict)
    unlike: list[Mismatch] = Field(default_factory=list)
    differs: list[Mismatch] = Field(default_factory=list)
    old_file: str | None = None
    new_file: str | None = None
    compare_command: str | None = None
    """Where separate runs leave the question open."""


class Diff(Section):
    old: str
    new: str
    threshold: float
    regressions: int
    comparisons: int
    """How many intervals hold together, 19 times in 20."""
    experiments: list[Change]
    skipped: list[str]
    """The files that cannot be read, each with the reason."""

    @property
    def is_complete(self) -> bool:
        """Whether something was compared, and nothing could not be."""
        lacking = any(change.status in _NOT_JUDGED for change in self.experiments)
        return bool(self.comparisons) and not (lacking or self.skipped)


def diff(
    old: ResultSet,
    new: ResultSet,
    threshold: float,
    folders: Folders | None = None,
    only_newer: bool = False,
    settle: Callable[[Entry, Entry], str] | None = None,
    limits: Limits | None = None,
) -> Diff:
    """`pairs` says what `folders` and `only_newer` do."""
    paired = list(pairs(old, new, folders, only_newer))
    damaged = old.damaged | new.damaged
    unreadable = {Path(place.rpartition(":")[2]).stem for place in damaged}
    changes = [_change(pair, unreadable, threshold) for pair in paired]
    if limits:
        _hold_to(limits, changes, paired)
    tested = [
        (arm, difference(*estimates))
        for change, (_, before, after, _) in zip(changes, paired, strict=True)
        if change.status == "compared" and before and after
        for name, arm in change.arms.items()
        if len(estimates := [e for s in (before, after) if (e := estimate_of(s.result, name))]) == 2
    ]
    for arm, estimate in tested:
        found = judge(estimate, len(tested), threshold)
        arm.change_ci_points, arm.verdict = found.interval, found.verdict
        arm.regression |= found.regression
    for change, (_, before, after, _) in zip(changes, paired, strict=True):
        change.regression |= any(arm.regression for arm in change.arms.values())
        is_open = change.status in ("not comparable", "too noisy")
        if settle and before and after and (is_open or _is_close(change, threshold)):
            change.compare_command = settle(before, after)
    return Diff(
        old=old.title,
        new=new.title,
        threshold=threshold,
        regressions=sum(change.regression for change in changes),
        comparisons=len(tested),
        experiments=changes,
        skipped=list(damaged.values()),
    )


def _hold_to(limits: Limits, changes: Sequence[Change], paired: Sequence[Pair]) -> None:
    """A suite may have experiments with no answers, but a limit that none meets would pass all."""
    unmeasured = set(limits.unmeasured(Quality()))
    for change, (_, _, new, stale) in zip(changes, paired, strict=True):
        if new and not stale:
            name = leading_arm(new.result)[0]
            scores = (new.result.generation_info.quality or {}).get(name, Quality())
            unmeasured &= set(limits.unmeasured(scores))
            if reasons := list(limits.broken_by(scores)):
                arm = change.arms.setdefault(name, ArmChange())
                arm.reasons, arm.regression = [*arm.reasons, *reasons], True
    if unmeasured:
        raise InputError(
            f"No new result has the figure {min(unmeasured)}, which a limit was set for. Run a "
            "trained adapter with a data set that has answers."
        )


def _is_close(change: Change, threshold: float) -> bool:
    """A rise of at least half the threshold, whose interval has the threshold inside it."""
    return any(
        (arm.change_points or 0) > threshold / 2 and low <= threshold <= high
        for arm in change.arms.values()
        if arm.change_ci_points
        for low, high in [arm.change_ci_points]
    )


def _change(pair: Pair, unreadable: set[str], threshold: float) -> Change:
    name, old, new, stale = pair
    change = Change(
        name=name,
        status="added" if new else "removed",
        old_file=old.place if old else None,
        new_file=new.place if new else None,
    )
    if stale or (name in unreadable and not (old and new)):
        change.status = "unreadable" if name in unreadable else "stale"
        return change
    runs = [(side.result.run_info, side.result.headline) for side in (old, new) if side]
    if len(runs) == 2 and runs[0] == runs[1]:
        change.status = "unchanged"
        return change
    old_ran, new_ran = (
        side.result if side and side.status is BenchmarkStatus.SUCCESS else None
        for side in (old, new)
    )
    if new and not new_ran:
        change.status, change.error = "failed", new.result.run_info.error
        change.regression = bool(old_ran)
        return change
    change.arms = _arms(old_ran, new_ran)
    if old and new_ran and not old_ran:
        change.status = "mended"
    if old_ran and new_ran:
        both = [a for a in change.arms.values() if a.old_pct is not None and a.new_pct is not None]
        if old_ran.generation_info.arms and new_ran.generation_info.arms:
            change.unlike = Conditions.of(old_ran).unlike(Conditions.of(new_ran))
            change.differs = other_differences(old_ran, new_ran)
        noisy = both and not any(arm.old_ci_pct and arm.new_ci_pct for arm in both)
        change.status = "not comparable" if change.unlike else "too noisy" if noisy else "compared"
        for arm_name, arm in change.arms.items():
            arm.reasons = regressions_of(old_ran, new_ran, arm_name, change.unlike)
            arm.counts = count_changes(old_ran, new_ran, arm_name, change.unlike)
            if change.status != "compared":
                arm.reasons += more_work(arm.counts, threshold)
            arm.regression = bool(arm.reasons)
        for arm in both if not change.unlike else ():
            arm.change_points = round((arm.new_pct or 0.0) - (arm.old_pct or 0.0), 3)
    return change


def _arms(old: Result | None, new: Result | None) -> dict[str, ArmChange]:
    before, after = (overheads(side) if side else {} for side in (old, new))
    arms = {}
    for name in after | before:
        old_pct, old_ci = before.get(name, (None, None))
        new_pct, new_ci = after.get(name, (None, None))
        was = figures_of(old, name) if old and name in before else {}
        now = figures_of(new, name) if new and name in after else {}
        figures = {key: (was.get(key), now.get(key)) for key in was | now}
        arms[name] = ArmChange(
            old_pct=old_pct,
            old_ci_pct=old_ci,
            new_pct=new_pct,
            new_ci_pct=new_ci,
            figures={key: pair for key, pair in figures.items() if pair != (None, None)},
        )
    return arms
