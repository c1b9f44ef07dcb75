"""Loss per answer token, and its change between two arms that read the same examples."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

from adapterbench.stats.estimate import Interval

# Rounding alone moves a loss by far less, yet alike in every example, which would look certain.
NEGLIGIBLE = 1e-4


def mean_loss(losses: Sequence[float], tokens: Sequence[int]) -> float:
    """`losses` holds each example's sum over its tokens."""
    return math.fsum(losses) / sum(tokens)


def loss_change(
    losses: Sequence[float], reference: Sequence[float], tokens: Sequence[int]
) -> tuple[float, Interval | None]:
    """With a 95% interval over examples, since the tokens of one answer are not independent."""
    differences, counts, examples = np.subtract(losses, reference), np.array(tokens), len(tokens)
    change = float(differences.sum() / counts.sum())
    if examples < 2:
        return change, None
    residuals = differences - change * counts
    error = math.sqrt(residuals @ residuals * examples / (examples - 1)) / counts.sum()
    half = float(stdtrit(examples - 1, 0.975) * error)
    return change, (change - half, change + half)
