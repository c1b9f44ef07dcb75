"""A change with its interval, and the one rule that turns a change in time into a verdict."""

from typing import Literal, NamedTuple

Verdict = Literal["slower", "faster", "same", "unsure"]
Interval = tuple[float, float]

SAME_WITHIN_PCT = 1.0
"""Two times are the same if the whole interval of their change lies this close to zero."""


class Change(NamedTuple):
    """How far a figure of one arm lies from that of another. For a time, it is in percent."""

    value: float
    interval: Interval | None = None
    """The 95% confidence interval, or None if there were too few samples for one."""

    @property
    def half_width(self) -> float | None:
        return None if self.interval is None else (self.interval[1] - self.interval[0]) / 2

    def is_as_precise_as(self, aim: float) -> bool:
        """Returns whether the interval lies within `aim`, allowing for its three decimals."""
        return self.half_width is not None and self.half_width <= aim + 0.001

    def is_above(self, limit: float) -> bool:
        return self.interval is not None and self.interval[0] > limit

    def is_below(self, limit: float) -> bool:
        return self.interval is not None and self.interval[1] < limit

    def is_regression(self, threshold: float | None) -> bool:
        """Returns whether this is a rise of over `threshold` whose interval lies above zero."""
        return threshold is not None and self.value > threshold and self.is_above(0)

    def rounded(self, decimals: int) -> "Change":
        if self.interval is None:
            return Change(round(self.value, decimals))
        low, high = self.interval
        return Change(round(self.value, decimals), (round(low, decimals), round(high, decimals)))


def judge(change: Change, equal_work: bool = False) -> Verdict:
    """Returns the verdict on a change in time. All advice and every gate on time rests on it.

    `equal_work` says that both arms were counted to run the same operators. They are then the
    same, unless the whole interval lies more than a point from zero.
    """
    clearly_differs = change.is_above(SAME_WITHIN_PCT) or change.is_below(-SAME_WITHIN_PCT)
    if equal_work and not clearly_differs:
        return "same"
    if change.interval is None:
        return "unsure"
    low, high = change.interval
    if low >= -SAME_WITHIN_PCT and high <= SAME_WITHIN_PCT:
        return "same"
    if low > 0:
        return "slower"
    if high < 0:
        return "faster"
    return "unsure"
