"""An overhead with its uncertainty, how such estimates combine, and the scatter between runs.

An interval has two parts: the noise within a run, and an `Allowance` for how fresh runs differ.
A "point" is a percentage point of overhead.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from statistics import fmean
from typing import NamedTuple

from scipy.special import chdtri, ndtri, stdtrit

from adapterbench.stats.change import Change, Interval

FALSE_ALARMS = 0.05
"""The chance that any interval of a set misses its true value."""


class Allowance(NamedTuple):
    """The standard deviation between fresh runs: in points, and as a share of the overhead.

    It stands for what no sampling within one process can see: where its weights happen to lie,
    and how the machine's current state changes the cost of dispatch relative to arithmetic.
    """

    points: float
    share: float
    processes: int | None = None
    """The number of processes that it was measured over, or None if it is assumed."""


ASSUMED = Allowance(points=0.15, share=0.03)
"""The allowance on a machine that has not been calibrated."""

# When an allowance is measured, a few runs can agree by luck. So the total variance is taken at its
# upper 80% limit, and neither part goes below a third of what is otherwise assumed.
_CONFIDENCE = 0.8
_MIN_ALLOWANCE = Allowance(ASSUMED.points / 3, ASSUMED.share / 3)
# A smaller overhead says nothing about the share.
_LARGE_ENOUGH_PCT = 5.0


@dataclass(frozen=True)
class Estimate:
    """An overhead in percent, with its uncertainty.

    `variance` is the variance within the run, or None if the samples cannot give one.
    """

    value: float
    variance: float | None = None
    degrees_of_freedom: float = 1.0
    influence: tuple[float, ...] = ()
    """How each stretch of the run moves the value. See `overhead.jackknife`."""
    between_runs: float | None = None
    """A standard deviation, where it is not the usual one for an overhead of this size."""
    allowance: Allowance = ASSUMED
    lowest: float = -100.0
    """No time falls by over 100%. A difference of two overheads has no such limit."""

    @property
    def between(self) -> float:
        """The standard deviation between fresh runs, in points."""
        if self.between_runs is not None:
            return self.between_runs
        return math.hypot(self.allowance.points, self.allowance.share * self.value)

    def half_width(self, confidence: float = 0.95) -> float | None:
        if self.variance is None:
            return None
        # Each part has its own quantile. Pooling their degrees of freedom would reward a variance
        # that is small by luck, which with few generations is common.
        probability = (1 + confidence) / 2
        within = stdtrit(self.degrees_of_freedom, probability) * math.sqrt(self.variance)
        return math.hypot(within, ndtri(probability) * self.between)

    def interval(self, confidence: float = 0.95) -> Interval | None:
        if (half := self.half_width(confidence)) is None:
            return None
        return max(self.value - half, self.lowest), self.value + half

    def as_change(self, among: int = 1) -> Change:
        """Returns the value and its interval, rounded as a result holds them.

        The interval is widened, so that those of `among` estimates all hold 19 times in 20.
        """
        return Change(self.value, self.interval(confidence_among(among))).rounded(3)


def confidence_among(comparisons: int) -> float:
    """Returns each interval's confidence when they share the false alarms equally (Bonferroni)."""
    return 1 - FALSE_ALARMS / max(comparisons, 1)


def difference(old: Estimate, new: Estimate) -> Estimate:
    """Returns `new` minus `old`, for estimates from separate runs."""
    value = new.value - old.value
    if old.variance is None or new.variance is None:
        return Estimate(value)
    return Estimate(
        value,
        variance=old.variance + new.variance,
        degrees_of_freedom=pooled_freedom([old, new]),
        between_runs=math.hypot(old.between, new.between),
        lowest=-math.inf,
    )


def compounded(one: Estimate, other: Estimate) -> Estimate:
    """Returns the total of one overhead on top of another, estimated from separate samples."""
    first = 1 + one.value / 100
    second = 1 + other.value / 100
    value = 100 * (first * second - 1)
    if one.variance is None or other.variance is None:
        return Estimate(value)
    return Estimate(
        value,
        variance=second**2 * one.variance + first**2 * other.variance,
        degrees_of_freedom=pooled_freedom([one, other]),
        between_runs=math.hypot(second * one.between, first * other.between),
    )


def pooled_freedom(estimates: Sequence[Estimate]) -> float:
    """Returns Welch's degrees of freedom for the sum of the estimates."""
    variances = [(e.variance or 0.0, e.degrees_of_freedom) for e in estimates]
    spread = sum(variance**2 / freedom for variance, freedom in variances)
    return sum(variance for variance, _ in variances) ** 2 / spread if spread else 1.0


def mean_of(estimates: Sequence[Estimate]) -> Estimate:
    """Returns the mean of estimates whose samples were taken in turns during one run."""
    value = fmean(estimate.value for estimate in estimates)
    variances = [e.variance for e in estimates if e.variance is not None]
    if len(variances) < len(estimates):
        return Estimate(value)
    variance = sum(variances)
    freedom = pooled_freedom(estimates)
    # A slow change moves all of them at once, and does not average out between them.
    stretches = list(zip_longest(*(estimate.influence for estimate in estimates), fillvalue=0.0))
    joint_variance = sum(sum(stretch) ** 2 for stretch in stretches)
    if joint_variance > variance:
        # The further it exceeds the plain sum, the more the interval rests on these few stretches.
        share = variance / joint_variance
        variance = joint_variance
        freedom = 1 / (share / freedom + (1 - share) / (len(stretches) - 1))
    return Estimate(
        value,
        variance=variance / len(estimates) ** 2,
        degrees_of_freedom=freedom,
        allowance=estimates[0].allowance,
    )


def measured_allowance(controls: Sequence[Estimate], adapters: Sequence[Estimate]) -> Allowance:
    """Returns the scatter between runs, given the estimates of several fresh runs.

    The control, whose true overhead is zero, gives the fixed part (`points`). The adapter gives the
    part that grows with the overhead (`share`).
    """
    points = max(_excess(controls, 0.0, len(controls)), _MIN_ALLOWANCE.points)
    overhead = fmean(estimate.value for estimate in adapters)
    excess = _excess(adapters, overhead, len(adapters) - 1)
    if abs(overhead) < _LARGE_ENOUGH_PCT:
        return Allowance(
            points=round(max(points, excess), 3), share=ASSUMED.share, processes=len(controls)
        )
    share = math.sqrt(max(excess**2 - points**2, 0)) / abs(overhead)
    return Allowance(
        points=round(points, 3),
        share=round(max(share, _MIN_ALLOWANCE.share), 4),
        processes=len(controls),
    )


def _excess(estimates: Sequence[Estimate], centre: float, freedom: int) -> float:
    """Returns the standard deviation about `centre` that noise within the runs does not explain."""
    squares = sum((estimate.value - centre) ** 2 for estimate in estimates)
    total_variance = squares / chdtri(freedom, _CONFIDENCE)
    within_variance = fmean(estimate.variance or 0.0 for estimate in estimates)
    return math.sqrt(max(total_variance - within_variance, 0))


def significant(value: float) -> float:
    """Rounds to six significant digits."""
    return float(f"{value:.6g}")
