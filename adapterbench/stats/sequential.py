"""Stops sampling once it is clear on which side of some boundaries a change lies."""

from collections.abc import Sequence
from dataclasses import dataclass

from adapterbench.stats.estimate import Estimate
from adapterbench.stats.verdicts import confidence_among

# Each look is another chance to be wrong. An early one must be this much surer, which leaves the
# error rate of the last look nearly as it was (the rule of Haybittle and Peto).
_STRICTER = 10


@dataclass(frozen=True)
class Question:
    boundaries: Sequence[float]
    """The changes, in percent, that the interval must exclude."""
    comparisons: int = 1

    def is_answered(self, estimate: Estimate, early: bool = False) -> bool:
        comparisons = self.comparisons * _STRICTER if early else self.comparisons
        bounds = estimate.interval(confidence_among(comparisons))
        if bounds is None:
            return False
        low, high = bounds
        return not any(low <= boundary <= high for boundary in self.boundaries)
