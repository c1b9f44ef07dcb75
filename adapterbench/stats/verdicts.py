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
    """Returns each interval's confidence when they share the false alarms equally (Bonferroni)."""
    return 1 - FALSE_ALARMS / max(comparisons, 1)


def judge(estimate: Estimate, among: int = 1, threshold: float | None = None) -> Judgement:
    """Returns the verdict on an estimate, and whether it is a regression.

    The interval is widened so that those of `among` estimates all hold 19 times in 20. A regression
    is a rise of over `threshold` whose interval lies above zero.
    """
    bounds = estimate.interval(confidence_among(among))
    rose = bounds is not None and bounds[0] > 0
    rounded = None if bounds is None else (round(bounds[0], 3), round(bounds[1], 3))
    return Judgement(
        change=round(estimate.value, 3),
        interval=rounded,
        verdict=verdict_on(bounds),
        regression=rose and threshold is not None and estimate.value > threshold,
    )
