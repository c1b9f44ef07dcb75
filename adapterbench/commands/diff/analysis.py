"""Judges what changed between two sets of results.

The intervals are widened so that a whole diff has one chance in twenty of a false alarm.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from pydantic import Field

from adapterbench.analysis.headline import figures_of, leading_arm, overheads
from adapterbench.answers.gates import Limits
from adapterbench.commands.diff.pairing import Pair, pairs
from adapterbench.commands.diff.regressions import (
    CountChange,
    count_changes,
    more_work,
    regressions_of,
)
from adapterbench.errors import InputError
from adapterbench.schema.generation import ArmResult, Quality
from adapterbench.schema.result import BenchmarkStatus, Result
from adapterbench.schema.sections import Section
from adapterbench.stats.change import Interval, Verdict, judge
from adapterbench.stats.estimate import difference
from adapterbench.storage.comparability import Conditions, Mismatch, other_differences
from adapterbench.storage.result_sets import Entry, ResultSet
from adapterbench.storage.staleness import Folders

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
    """The old and the new value of each figure of memory, size and quality."""
    counts: list[CountChange] = Field(default_factory=list)
    """How the counts of work in a step changed: operators, FLOPs and bytes allocated."""


class ExperimentDiff(Section):
    name: str
    status: Status
    regression: bool = False
    error: str | None = None
    arms: dict[str, ArmChange] = Field(default_factory=dict)
    unlike: list[Mismatch] = Field(default_factory=list)
    """The differences that make the two results not comparable."""
    differs: list[Mismatch] = Field(default_factory=list)
    """The differences that may explain a change, but leave the results comparable."""
    old_file: str | None = None
    new_file: str | None = None
    compare_command: str | None = None
    """The command that would settle the question, if separate runs leave it open."""


class Diff(Section):
    old: str
    new: str
    threshold: float
    regressions: int
    comparisons: int
    """The number of intervals. They are widened so that all of them hold 19 times in 20."""
    experiments: list[ExperimentDiff]
    skipped: list[str]
    """The files that cannot be read, each with the reason."""

    @property
    def is_complete(self) -> bool:
        """Whether something was compared, and nothing was skipped or left unjudged."""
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
    """Compares two sets of results, experiment by experiment.

    `pairs` says what `folders` and `only_newer` do. `settle` returns the command that would decide
    a pair which these results leave open.
    """
    paired = list(pairs(old, new, folders, only_newer))
    damaged = old.damaged | new.damaged
    # A place is PATH or REF:PATH, and a file is named after its experiment.
    unreadable = {Path(place.rpartition(":")[2]).stem for place in damaged}
    changes = [_change(pair, unreadable, threshold) for pair in paired]
    if limits:
        _apply_limits(limits, changes, paired)
    # The number of comparisons sets the width of each interval, so all are collected first.
    tested = []
    for change, (_, before, after, _) in zip(changes, paired, strict=True):
        if change.status == "compared" and before and after:
            for name, arm in change.arms.items():
                old_estimate = before.result.generation_info.arms.get(name, ArmResult()).estimate
                new_estimate = after.result.generation_info.arms.get(name, ArmResult()).estimate
                if old_estimate and new_estimate:
                    tested.append((arm, difference(old_estimate, new_estimate)))
    for arm, estimate in tested:
        found = estimate.as_change(among=len(tested))
        arm.change_ci_points = found.interval
        arm.verdict = judge(found)
        arm.regression |= found.is_regression(threshold)
    for change, (_, before, after, _) in zip(changes, paired, strict=True):
        change.regression |= any(arm.regression for arm in change.arms.values())
        is_open = change.status in ("not comparable", "too noisy")
        if settle and before and after and (is_open or _is_near_threshold(change, threshold)):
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


def _apply_limits(
    limits: Limits, changes: Sequence[ExperimentDiff], paired: Sequence[Pair]
) -> None:
    """Marks each new result that breaks a limit as a regression.

    Some experiments of a suite may have no answers. But if no result has the figure that a limit is
    for, everything would pass, so that is an error.
    """
    # An empty Quality lacks every figure, so this starts as all those that have a limit.
    unmeasured = set(limits.unmeasured(Quality()))
    for change, (_, _, new, stale) in zip(changes, paired, strict=True):
        if new and not stale:
            name = leading_arm(new.result)[0]
            scores = new.result.generation_info.quality_of(name)
            unmeasured &= set(limits.unmeasured(scores))
            if reasons := list(limits.broken_by(scores)):
                arm = change.arms.setdefault(name, ArmChange())
                arm.reasons = [*arm.reasons, *reasons]
                arm.regression = True
    if unmeasured:
        raise InputError(
            f"No new result has the figure {min(unmeasured)}, which a limit was set for. Run a "
            "trained adapter with a data set that has answers."
        )


def _is_near_threshold(change: ExperimentDiff, threshold: float) -> bool:
    """Returns whether an arm's interval holds the threshold, and it rose by over half of that."""
    for arm in change.arms.values():
        if arm.change_ci_points:
            low, high = arm.change_ci_points
            if (arm.change_points or 0) > threshold / 2 and low <= threshold <= high:
                return True
    return False


def _change(pair: Pair, unreadable: set[str], threshold: float) -> ExperimentDiff:
    """Returns one experiment's diff, without the intervals and verdicts that `diff` adds."""
    name, old, new, stale = pair
    change = ExperimentDiff(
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
    old_ran = _successful_result(old)
    new_ran = _successful_result(new)
    if new and not new_ran:
        change.status = "failed"
        change.error = new.result.run_info.error
        change.regression = bool(old_ran)
        return change
    change.arms = _arms(old_ran, new_ran)
    if old and new_ran and not old_ran:
        change.status = "mended"
    if old_ran and new_ran:
        _compare_results(change, old_ran, new_ran, threshold)
    return change


def _successful_result(entry: Entry | None) -> Result | None:
    return entry.result if entry and entry.status is BenchmarkStatus.SUCCESS else None


def _compare_results(change: ExperimentDiff, old: Result, new: Result, threshold: float) -> None:
    """Fills in the status of `change` and what changed in each arm, for two successful runs."""
    both = [a for a in change.arms.values() if a.old_pct is not None and a.new_pct is not None]
    if old.generation_info.arms and new.generation_info.arms:
        change.unlike = Conditions.of(old).unlike(Conditions.of(new))
        change.differs = other_differences(old, new)
    if change.unlike:
        change.status = "not comparable"
    elif both and not any(arm.old_ci_pct and arm.new_ci_pct for arm in both):
        change.status = "too noisy"
    else:
        change.status = "compared"
    for name, arm in change.arms.items():
        arm.reasons = regressions_of(old, new, name, change.unlike)
        arm.counts = count_changes(old, new, name, change.unlike)
        if change.status != "compared":
            arm.reasons += more_work(arm.counts, threshold)
        arm.regression = bool(arm.reasons)
    if not change.unlike:
        for arm in both:
            arm.change_points = round((arm.new_pct or 0.0) - (arm.old_pct or 0.0), 3)


def _arms(old: Result | None, new: Result | None) -> dict[str, ArmChange]:
    before = overheads(old) if old else {}
    after = overheads(new) if new else {}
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
