"""How much more to sample for an interval of a given width."""

from collections.abc import Sequence
from dataclasses import replace

from adapterbench.stats.compare import overall
from adapterbench.stats.estimate import Estimate
from adapterbench.stats.samples import Generation

PILOT_ROUNDS = 3
_GROWTHS = (1.5, 2.0, 3.0, 4.0, 6.0, 8.0)
_MIN_GROWTH_AFTER_PILOT = 2
_MARGIN = 0.8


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
