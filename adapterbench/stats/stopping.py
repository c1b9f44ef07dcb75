"""When to stop sampling: at an interval of a given width, or once a change is clear.

`growth_needed` is the first rule, and `TimingQuestion` the second. A "look" is one check of the
samples so far, and the "pilot" is the rounds before the first look.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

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


def growth_needed(generations: Sequence[Generation], aim: float, pilot: bool) -> float:
    """Returns the factor by which the sample should grow before the next look, or 1 if enough.

    Stopping as soon as an interval looks tight would select the ones that are tight by luck. So the
    pilot only plans, the plan aims below the target, and the looks are few and far apart.
    """
    reference, *others = generations[0].arms
    estimates = [overall(generations, arm, reference) for arm in others]
    if not pilot and all(_reaches(estimate, 1, aim) for estimate in estimates):
        return 1.0
    for growth in _GROWTHS:
        if pilot and growth < _MIN_GROWTH_AFTER_PILOT:
            continue
        if all(_reaches(estimate, growth, _MARGIN * aim) for estimate in estimates):
            return growth
    return _GROWTHS[-1]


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
