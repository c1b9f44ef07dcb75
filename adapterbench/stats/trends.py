"""Changes over the course of a run, which one figure for all of it would hide."""

import math
from collections.abc import Sequence
from statistics import median

from adapterbench.stats.disturbance import is_too_disturbed
from adapterbench.stats.overhead import overall
from adapterbench.stats.samples import Generation, by_category, with_arms

Groups = list[list[Generation]]
_DRIFT_CONFIDENCE = 0.995


def speed_drift(generations: Sequence[Generation], arm: str) -> float | None:
    """Returns an arm's step time in the second half of the run, divided by that in the first."""
    halves = [_halves(group) for group in _categories_with(generations, at_least=4)]
    ratios = [
        _median_step_time(late, arm) / _median_step_time(early, arm) for early, late in halves
    ]
    return median(ratios) if ratios else None


def overhead_drift(
    generations: Sequence[Generation], arm: str, reference: str
) -> tuple[float, float] | None:
    """Returns the overhead in each half of the run, if they differ by far more than chance."""
    halves = [_halves(group) for group in _categories_with(with_arms(generations, arm), at_least=4)]
    if not halves:
        return None
    first_half = [generation for first, _ in halves for generation in first]
    second_half = [generation for _, second in halves for generation in second]
    if any(is_too_disturbed(half, arm, reference) for half in (first_half, second_half)):
        return None
    early = overall(first_half, arm, reference)
    late = overall(second_half, arm, reference)
    allowed = math.hypot(
        early.half_width(_DRIFT_CONFIDENCE) or math.inf,
        late.half_width(_DRIFT_CONFIDENCE) or math.inf,
    )
    if abs(late.value - early.value) > allowed:
        return early.value, late.value
    return None


def first_round_excess(generations: Sequence[Generation], arm: str) -> float | None:
    """Returns the ratio of an arm's step time in its first generation to that in later ones.

    It takes the category where the ratio is lowest, since a cold start shows in every category and
    a burst of noise seldom does.
    """
    groups = _categories_with(with_arms(generations, arm), at_least=3)
    ratios = (_median_step_time(g[:1], arm) / _median_step_time(g[1:], arm) for g in groups)
    return min(ratios, default=None)


def _categories_with(generations: Sequence[Generation], at_least: int) -> Groups:
    """Returns the generations of each category that has at least this many."""
    return [group for group in by_category(generations).values() if len(group) >= at_least]


def _halves(group: list[Generation]) -> tuple[list[Generation], list[Generation]]:
    return group[: len(group) // 2], group[len(group) // 2 :]


def _median_step_time(generations: Sequence[Generation], arm: str) -> float:
    """Returns the median step time. Unlike the total, it hardly depends on the prompt's length."""
    steps = [sum(s) for g in generations for by_arm in g.times.values() for s in by_arm[arm]]
    return max(median(steps), 1e-9)
