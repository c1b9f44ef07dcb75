"""Changes over the course of a run, which one figure for all of it would hide."""

import math
from collections.abc import Sequence
from statistics import median

from adapterbench.stats.compare import overall
from adapterbench.stats.disturbance import is_too_disturbed
from adapterbench.stats.samples import Generation, by_category, with_arms

Groups = list[list[Generation]]


def speed_drift(generations: Sequence[Generation], arm: str) -> float | None:
    """An arm's time in the second half over that in the first."""
    halves = [_halves(group) for group in _long_enough(generations, 4)]
    ratios = [_pace(late, arm) / _pace(early, arm) for early, late in halves]
    return median(ratios) if ratios else None


def overhead_drift(
    generations: Sequence[Generation], arm: str, reference: str
) -> tuple[float, float] | None:
    """The overhead in each half, if they differ by far more than chance."""
    halves = [_halves(group) for group in _long_enough(with_arms(generations, arm), 4)]
    if not halves:
        return None
    parts = [[generation for pair in halves for generation in pair[i]] for i in (0, 1)]
    if any(is_too_disturbed(part, arm, reference) for part in parts):
        return None
    early, late = (overall(part, arm, reference) for part in parts)
    allowed = math.hypot(early.half_width(0.995) or math.inf, late.half_width(0.995) or math.inf)
    return (early.value, late.value) if abs(late.value - early.value) > allowed else None


def first_round_excess(generations: Sequence[Generation], arm: str) -> float | None:
    """An arm's first generation over its later ones, in the category where that is least.

    A cold start shows in every category, where a burst of noise seldom does.
    """
    groups = _long_enough(with_arms(generations, arm), 3)
    return min((_pace(g[:1], arm) / _pace(g[1:], arm) for g in groups), default=None)


def _long_enough(generations: Sequence[Generation], count: int) -> Groups:
    return [group for group in by_category(generations).values() if len(group) >= count]


def _halves(group: list[Generation]) -> tuple[list[Generation], list[Generation]]:
    return group[: len(group) // 2], group[len(group) // 2 :]


def _pace(generations: Sequence[Generation], arm: str) -> float:
    """The usual step, which unlike the total hardly depends on the length of the prompt."""
    steps = [sum(s) for g in generations for by_arm in g.times.values() for s in by_arm[arm]]
    return max(median(steps), 1e-9)
