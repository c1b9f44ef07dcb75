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
from adapterbench.commands.diff.regressions import CountChange, count_changes, more_work, ruling_on
from adapterbench.experiment.arms import ADAPTER
from adapterbench.schema.generation import ArmResult
from adapterbench.schema.result import BenchmarkStatus, Result
from adapterbench.schema.sections import Gated, Section
from adapterbench.stats.change import Interval, Verdict, judge
from adapterbench.stats.estimate import difference
from adapterbench.stats.ruling import YES, Ruling
from adapterbench.stats.samples import BASE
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
NOT_JUDGED = ("not comparable", "too noisy", "failed", "removed", "stale", "unreadable")


class ArmChange(Gated):
    old_pct: float | None = None
    old_ci_pct: Interval | None = None
    new_pct: float | None = None
    new_ci_pct: Interval | None = None
    change_points: float | None = None
    change_ci_points: Interval | None = None
    verdict: Verdict | None = None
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
    passed: bool | None
    """True if nothing regressed and all that had to be judged was, False if something regressed."""
    could_not_tell: list[str]
    """Why `passed` is None."""
    regressions: int
    comparisons: int
    """The number of intervals. They are widened so that all of them hold 19 times in 20."""
    experiments: list[ExperimentDiff]
    skipped: list[str]
    """The files that cannot be read, each with the reason."""


def diff(
    old: ResultSet,
    new: ResultSet,
    threshold: float,
    folders: Folders | None = None,
    only_newer: bool = False,
    settle: Callable[[Entry, Entry], str] | None = None,
    limits: Limits | None = None,
    strict: bool = False,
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
    ruling = _apply_limits(limits, changes, paired) if limits else YES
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
    ruling &= Ruling.all_of(map(_ruling_of, changes))
    if damaged:
        ruling &= Ruling.could_not_tell("a result cannot be read")
    if strict:
        ruling &= _is_complete(changes, comparisons=len(tested))
    return Diff(
        passed=ruling.as_json,
        could_not_tell=list(ruling.doubts),
        old=old.title,
        new=new.title,
        threshold=threshold,
        regressions=sum(change.regression for change in changes),
        comparisons=len(tested),
        experiments=changes,
        skipped=list(damaged.values()),
    )


def _ruling_of(change: ExperimentDiff) -> Ruling:
    """Returns the ruling on one experiment, with each doubt under the names of it and its arm."""
    doubts = [
        f"{change.name}, {name}: {doubt}"
        for name, arm in change.arms.items()
        for doubt in arm.could_not_tell
    ]
    return Ruling(failures=(change.name,) if change.regression else (), doubts=tuple(doubts))


def _is_complete(changes: Sequence[ExperimentDiff], comparisons: int) -> Ruling:
    """Demands, for `--strict`, that some times were compared, and that none were left out."""
    doubts = [f"{each.name} is {each.status}" for each in changes if each.status in NOT_JUDGED]
    if not (comparisons or doubts):
        doubts.append("nothing was compared")
    return Ruling(doubts=tuple(doubts))


def _apply_limits(
    limits: Limits, changes: Sequence[ExperimentDiff], paired: Sequence[Pair]
) -> Ruling:
    """Holds each new result to the limits that apply to it.

    Some experiments of a suite may have no answers. But a limit that applies to none would let
    everything pass, so the ruling that is returned has a doubt for it.
    """
    unused = list(limits.figures)
    for change, (_, old, new, is_stale) in zip(changes, paired, strict=True):
        if is_stale or (new and new.status is not BenchmarkStatus.SUCCESS):
            if limits.figures:
                unmeasured = Ruling.could_not_tell("it has no current result to hold to the limits")
                change.arms.setdefault(ADAPTER, ArmChange()).add_ruling(unmeasured)
        elif new:
            name, _ = leading_arm(new.result)
            sides = [side.result for side in (old, new) if side]
            due = [key for key in limits.figures if any(_is_due(key, side) for side in sides)]
            unused = [key for key in unused if key not in due]
            ruling = limits.judge(new.result.generation_info, name, due)
            if not ruling.is_yes:
                change.arms.setdefault(name, ArmChange()).add_ruling(ruling)
    return Ruling.all_of(
        Ruling.could_not_tell(f"no new result has the figure {key}, which a limit was set for")
        for key in unused
    )


def _is_due(figure: str, result: Result) -> bool:
    """Returns whether a result has a figure, or should have one and was not scored."""
    info = result.generation_info
    name, _ = leading_arm(result)
    if info.quality_of(name)[figure] is not None:
        return True
    if figure == "forgetting":
        return info.quality_of(BASE).forgetting is not None or bool(info.rows_to_score)
    is_marked = bool(info.matches and name in {*info.matches.correct, *info.matches.scores})
    return bool(info.rows_to_score or info.answers) and not is_marked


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
        arm.add_ruling(ruling_on(old, new, name, change.unlike))
        arm.counts = count_changes(old, new, name, change.unlike)
        if change.status != "compared":
            arm.add_ruling(Ruling(failures=tuple(more_work(arm.counts, threshold))))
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
