"""The loss and the exact match of answers, and their changes on the same examples."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from adapterbench.stats.estimate import Interval

# Rounding alone moves a loss by far less, yet alike in every example, which would look certain.
NEGLIGIBLE = 1e-4


class Change(NamedTuple):
    value: float
    interval: Interval | None
    """95%."""

    def is_above(self, limit: float) -> bool:
        return self.interval is not None and self.interval[0] > limit

    def is_below(self, limit: float) -> bool:
        return self.interval is not None and self.interval[1] < limit

    def rounded(self) -> tuple[float, Interval | None]:
        bounds = self.interval and (round(self.interval[0], 6), round(self.interval[1], 6))
        return round(self.value, 6), bounds


def mean_loss(losses: Sequence[float], tokens: Sequence[int]) -> float:
    """`losses` holds each example's sum over its tokens."""
    return math.fsum(losses) / sum(tokens)


def loss_change(
    losses: Sequence[float], reference: Sequence[float], tokens: Sequence[int]
) -> Change:
    """The interval is over examples, since the tokens of one answer are not independent."""
    differences, counts, examples = np.subtract(losses, reference), np.array(tokens), len(tokens)
    change = float(differences.sum() / counts.sum())
    if examples < 2:
        return Change(change, None)
    residuals = differences - change * counts
    error = math.sqrt(residuals @ residuals * examples / (examples - 1)) / counts.sum()
    half = float(stdtrit(examples - 1, 0.975) * error)
    return Change(change, (change - half, change + half))


def match_change(correct: Sequence[int], reference: Sequence[int]) -> Change:
    """By Agresti and Min's interval for paired shares, which stays wide where no pair differs."""
    differences, padded = np.subtract(correct, reference), len(correct) + 2
    net, differing = int(differences.sum()), int(np.abs(differences).sum())
    half = float(ndtri(0.975)) * math.sqrt(differing + 1 - net**2 / padded) / padded
    change, centre = net / len(correct), net / padded
    low, high = min(centre - half, change), max(centre + half, change)
    return Change(change, (max(low, -1), min(high, 1)))
