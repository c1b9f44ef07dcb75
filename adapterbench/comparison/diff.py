"""What changed between two sets of results, with one chance in twenty of a false alarm in all."""

from collections.abc import Callable, Iterator
from typing import Literal

from pydantic import Field

from adapterbench.comparison.comparability import Conditions, Mismatch, other_differences
from adapterbench.comparison.figures import figures_of, overheads
from adapterbench.comparison.result_sets import Entry, ResultSet, newest
from adapterbench.errors import InputError
from adapterbench.schema.result import BenchmarkResult
from adapterbench.schema.run import BenchmarkStatus
from adapterbench.schema.sections import Section
from adapterbench.stats.compare import degrees_of_freedom
from adapterbench.stats.estimate import (
    Estimate,
    Interval,
    Verdict,
    difference,
    pooled_freedom,
    verdict_on,
)

FALSE_ALARMS = 0.05
Status = Literal[
    "compared", "not comparable", "too noisy", "failed", "mended", "unchanged", "added", "removed"
]


class ArmChange(Section):
    old_pct: float | None = None
    old_ci_pct: Interval | None = None
    new_pct: float | None = None
    new_ci_pct: Interval | None = None
    change_points: float | None = None
    change_ci_points: Interval | None = None
    verdict: Verdict | None = None
    regression: bool = False
    figures: dict[str, tuple[float | None, float | None]] = Field(default_factory=dict)
    """Memory, size and quality: old and new."""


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


def diff(
    old: ResultSet,
    new: ResultSet,
    threshold: float,
    only_newer: bool = False,
    settle: Callable[[Entry, Entry], str] | None = None,
) -> Diff:
    """With `only_newer`, a result that the old side has since replaced counts as unchanged."""
    pairs = list(_pairs(old, new, only_newer))
    changes = [_change(before, after) for before, after in pairs]
    tested = [
        (change, arm, difference(*estimates))
        for change, (before, after) in zip(changes, pairs, strict=True)
        if change.status == "compared" and before and after
        for name, arm in change.arms.items()
        if len(estimates := [e for s in (before, after) if (e := estimate_of(s.result, name))]) == 2
    ]
    for change, arm, estimate in tested:
        # Bonferroni: each interval gets an equal share of the chance to miss.
        half = estimate.half_width(1 - FALSE_ALARMS / len(tested)) or 0.0
        low, high = round(estimate.value - half, 3), round(estimate.value + half, 3)
        arm.change_ci_points, arm.verdict = (low, high), verdict_on((low, high))
        arm.regression = low > 0 and estimate.value > threshold
        change.regression |= arm.regression
    for change, (before, after) in zip(changes, pairs, strict=True):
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
        skipped=[*old.damaged, *new.damaged],
    )


def _is_close(change: Change, threshold: float) -> bool:
    """A rise of at least half the threshold, whose interval has the threshold inside it."""
    return any(
        (arm.change_points or 0) > threshold / 2 and low <= threshold <= high
        for arm in change.arms.values()
        if arm.change_ci_points
        for low, high in [arm.change_ci_points]
    )


def estimate_of(result: BenchmarkResult, arm: str) -> Estimate | None:
    """From the stored intervals. Those of the categories give the degrees of freedom."""
    info = result.generation_info
    whole = info.arms.get(arm)
    if whole is None or whole.overhead_pct is None or whole.overhead_ci_pct is None:
        return None
    parts = []
    for name, category in info.by_category.items():
        figures = whole.by_category.get(name)
        if figures and figures.overhead_pct is not None and figures.overhead_ci_pct:
            freedom = degrees_of_freedom(sum(len(s.individual_runs) for s in category.samples))
            high = figures.overhead_ci_pct[1]
            parts.append(Estimate.from_interval(figures.overhead_pct, high, freedom))
    return Estimate.from_interval(
        whole.overhead_pct, whole.overhead_ci_pct[1], pooled_freedom(parts)
    )


def _pairs(
    old: ResultSet, new: ResultSet, only_newer: bool
) -> Iterator[tuple[Entry | None, Entry | None]]:
    before, after = (_by_name(result_set) for result_set in (old, new))
    if not before and not after:
        raise InputError(f"Neither {old.title} nor {new.title} holds a finished result.")
    if old.is_one_file and new.is_one_file:
        yield next(iter(before.values())), next(iter(after.values()))
        return
    # One file against many asks about that experiment alone.
    asked = before if old.is_one_file else after if new.is_one_file else before | after
    for name in sorted(asked):
        one, other = before.get(name), after.get(name)
        yield one, one if only_newer and one and other and other.started < one.started else other


def _by_name(result_set: ResultSet) -> dict[str, Entry]:
    runs = [entry for entry in result_set.entries if not entry.is_study]
    if result_set.is_one_file and result_set.entries and not runs:
        command = result_set.entries[0].result.run_info.command
        raise InputError(
            f"{result_set.title}: is from {command}, and diff compares runs. Use report."
        )
    found = {entry.name: entry for entry in newest(runs, lambda entry: entry.name)}
    if result_set.is_one_file and not found:
        raise InputError(
            "\n".join(result_set.damaged) or f"{result_set.title}: the run did not finish."
        )
    return found


def _change(old: Entry | None, new: Entry | None) -> Change:
    names = dict.fromkeys(side.name for side in (old, new) if side)
    change = Change(
        name=" to ".join(names),
        status="added" if new else "removed",
        old_file=old.place if old else None,
        new_file=new.place if new else None,
    )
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
        for arm in both if not change.unlike else ():
            arm.change_points = round((arm.new_pct or 0.0) - (arm.old_pct or 0.0), 3)
    return change


def _arms(old: BenchmarkResult | None, new: BenchmarkResult | None) -> dict[str, ArmChange]:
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
