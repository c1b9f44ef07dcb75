"""When to stop sampling: at an interval of a given width, or once a change is clear.

`growth_needed` and `growth_to_rank` are the first rule, and `TimingQuestion` is the second. A
"look" is one check of the samples so far, and the "pilot" is the rounds before the first look.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from adapterbench.stats.estimate import Estimate, confidence_among
from adapterbench.stats.overhead import overall
from adapterbench.stats.samples import Generation

PILOT_ROUNDS = 3
# The sample may grow by one of these factors between two looks.
_GROWTHS = (1.5, 2.0, 3.0, 4.0, 6.0, 8.0)
_MIN_GROWTH_AFTER_PILOT = 2
# The plan aims at this share of the half-width that was asked for.
_MARGIN = 0.8

# Each look is another chance to be wrong. An early one must be this much surer, which leaves the
# error rate of the last look nearly as it was (the rule of Haybittle and Peto).
_STRICTER = 10


class Aim(NamedTuple):
    """The widest half of an interval that will do: in points, or as a share of the figure."""

    points: float
    share: float = 0.0

    def at(self, overhead: float) -> float:
        return max(self.points, self.share * abs(overhead))


TO_RANK = Aim(points=2.0, share=0.1)
"""A suite times each experiment until its interval is this narrow."""
BUDGETS_BY_NEED = 6
"""It gives one experiment this many times `time_budget_s` at most."""
# A suite's pilot is one round, which is too little to plan a larger step on.
_MAX_GROWTH_TO_RANK = 3.0


def growth_needed(generations: Sequence[Generation], aim: Aim, pilot: bool) -> float:
    """Returns the factor by which the sample should grow before the next look, or 1 if enough.

    Stopping as soon as an interval looks tight would select the ones that are tight by luck. So the
    pilot only plans, the plan aims below the target, and the looks are few and far apart.
    """
    estimates = _estimates(generations)
    if not pilot and _all_reach(estimates, aim, growth=1, margin=1):
        return 1.0
    for growth in _GROWTHS:
        if pilot and growth < _MIN_GROWTH_AFTER_PILOT:
            continue
        if _all_reach(estimates, aim, growth, _MARGIN):
            return growth
    return _GROWTHS[-1]


def growth_to_rank(generations: Sequence[Generation], pilot: bool) -> float:
    """Is like `growth_needed` for the aim `TO_RANK`, but a pilot that is well within it will do.

    One round of a slow method takes a minute, and a second would seldom change its rank.
    """
    if pilot and _all_reach(_estimates(generations), TO_RANK, growth=1, margin=_MARGIN):
        return 1.0
    return min(growth_needed(generations, TO_RANK, pilot), _MAX_GROWTH_TO_RANK)


def _estimates(generations: Sequence[Generation]) -> list[Estimate]:
    reference, *others = generations[0].arms
    return [overall(generations, arm, reference) for arm in others]


def _all_reach(estimates: Sequence[Estimate], aim: Aim, growth: float, margin: float) -> bool:
    return all(_reaches(each, growth, margin * aim.at(each.value)) for each in estimates)


def _reaches(estimate: Estimate, growth: float, aim: float) -> bool:
    """Returns whether a sample `growth` times as large would have a half-width within `aim`."""
    if estimate.variance is None:
        return False
    expected = replace(
        estimate,
        variance=estimate.variance / growth,
        degrees_of_freedom=estimate.degrees_of_freedom * growth,
    )
    return (expected.half_width() or 0) <= aim


@dataclass(frozen=True)
class TimingQuestion:
    """Asks on which side of each boundary a change lies."""

    boundaries: Sequence[float]
    """The changes, in percent, that the interval must exclude."""
    comparisons: int = 1
    """How many comparisons share the chance of a false alarm."""

    def is_answered(self, estimate: Estimate, early: bool = False) -> bool:
        comparisons = self.comparisons * _STRICTER if early else self.comparisons
        bounds = estimate.interval(confidence_among(comparisons))
        if bounds is None:
            return False
        low, high = bounds
        return not any(low <= boundary <= high for boundary in self.boundaries)
