"""The one rule for a verdict and a regression, which `diff`, `compare` and `versions` share."""

from typing import NamedTuple

from adapterbench.stats.estimate import Estimate, Interval, Verdict, verdict_on

FALSE_ALARMS = 0.05


class Judgement(NamedTuple):
    change: float
    interval: Interval | None
    verdict: Verdict
    regression: bool


def confidence_among(comparisons: int) -> float:
    """Bonferroni: each interval gets an equal share of the chance to miss."""
    return 1 - FALSE_ALARMS / max(comparisons, 1)


def judge(estimate: Estimate, among: int = 1, threshold: float | None = None) -> Judgement:
    """The intervals of `among` estimates hold together 19 times in 20.

    A regression is a rise of over `threshold` whose interval lies above zero.
    """
    bounds = estimate.interval(confidence_among(among))
    rose = bounds is not None and bounds[0] > 0
    return Judgement(
        change=round(estimate.value, 3),
        interval=bounds and (round(bounds[0], 3), round(bounds[1], 3)),
        verdict=verdict_on(bounds),
        regression=rose and threshold is not None and estimate.value > threshold,
    )
