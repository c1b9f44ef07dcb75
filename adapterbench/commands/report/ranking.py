"""The overheads as a leaderboard shows them, so that chance is shown as no gain and no rank.

Two models that were counted to run the same operators on the same shapes are shown as equal, unless
their times clearly differ. A result's own panel, and the CSV, keep the figures as measured.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from adapterbench.analysis.headline import overheads
from adapterbench.experiment.arms import ADAPTER
from adapterbench.schema.generation import ArmResult
from adapterbench.stats.change import Change, judge
from adapterbench.stats.estimate import difference
from adapterbench.stats.samples import BASE
from adapterbench.storage.result_sets import Entry


class Shown(NamedTuple):
    overhead: Change
    equal_to: Sequence[str] = ()
    """The other experiments that do the same work, and share this figure."""
    is_as_the_base: bool = False


Ranking = dict[str, dict[str, Shown]]
"""What is shown for each experiment, by arm."""


def ranking(entries: Sequence[Entry]) -> Ranking:
    # Among many intervals some miss by chance, so each test of a difference allows for all.
    comparisons = sum(len(overheads(entry.result)) for entry in entries)
    found = {entry.name: _against_the_base(entry, comparisons) for entry in entries}
    for equals in _classes_of_equal_work(entries, comparisons):
        figures = [found[name][ADAPTER].overhead for name in equals]
        for name in equals:
            others = [other for other in equals if other != name]
            found[name][ADAPTER] = Shown(_mean_of(figures), equal_to=others)
    return found


def _against_the_base(entry: Entry, comparisons: int) -> dict[str, Shown]:
    arms = entry.result.generation_info.arms
    found = {}
    for name, overhead in overheads(entry.result).items():
        arm = arms.get(name, ArmResult())
        found[name] = Shown(overhead)
        if arm.variant_of and arm.estimate and arm.does_the_work_of(arms[BASE]):
            widened = arm.estimate.as_change(among=comparisons)
            if judge(widened, equal_work=True) == "same":
                found[name] = Shown(Change(0.0), is_as_the_base=True)
    return found


def _classes_of_equal_work(entries: Sequence[Entry], comparisons: int) -> list[list[str]]:
    """Returns the names of each set of two or more adapters that count as equal."""
    classes: list[dict[str, ArmResult]] = []
    for entry in entries:
        arm = entry.result.generation_info.arms.get(ADAPTER)
        if arm is None:
            continue
        for members in classes:
            if all(_are_equal(arm, other, comparisons) for other in members.values()):
                members[entry.name] = arm
                break
        else:
            classes.append({entry.name: arm})
    return [list(members) for members in classes if len(members) > 1]


def _are_equal(one: ArmResult, other: ArmResult, comparisons: int) -> bool:
    if not (one.estimate and other.estimate and one.does_the_work_of(other)):
        return False
    gap = difference(one.estimate, other.estimate).as_change(among=comparisons)
    return judge(gap, equal_work=True) == "same"


def _mean_of(figures: Sequence[Change]) -> Change:
    """Returns the mean, with the mean interval. Runs of one group share their base's noise."""
    value = fmean(figure.value for figure in figures)
    half = fmean(figure.half_width or 0.0 for figure in figures)
    return Change(value, (value - half, value + half))
