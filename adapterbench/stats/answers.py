"""The loss and the exact match of answers, and their changes on the same examples."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri, stdtrit

from adapterbench.stats.change import Change

# A smaller change in loss is ignored. Rounding moves a loss by far less than this, but it moves
# every example alike, so its interval would make the change look certain.
NEGLIGIBLE = 1e-4


def mean_loss(losses: Sequence[float], tokens: Sequence[int]) -> float:
    """Returns the loss per token. `losses` holds each example's sum over its tokens."""
    return math.fsum(losses) / sum(tokens)


def loss_change(
    losses: Sequence[float], reference: Sequence[float], tokens: Sequence[int]
) -> Change:
    """Returns the change in loss per token from `reference` to `losses`.

    The interval is over examples, since the tokens of one answer are not independent.
    """
    differences = np.subtract(losses, reference)
    counts = np.array(tokens)
    examples = len(tokens)
    change = float(differences.sum() / counts.sum())
    if examples < 2:
        return Change(change, None)
    residuals = differences - change * counts
    error = math.sqrt(residuals @ residuals * examples / (examples - 1)) / counts.sum()
    half = float(stdtrit(examples - 1, 0.975) * error)
    return Change(change, (change - half, change + half))


def match_change(correct: Sequence[int], reference: Sequence[int]) -> Change:
    """Returns the change in the share of correct answers from `reference` to `correct`.

    The interval is Agresti and Min's for paired proportions, which stays wide even if no pair
    differs.
    """
    differences = np.subtract(correct, reference)
    net = int(differences.sum())
    differing = int(np.abs(differences).sum())
    # The method adds half an example to each of the four outcomes that a pair can have.
    padded = len(correct) + 2
    half = float(ndtri(0.975)) * math.sqrt(differing + 1 - net**2 / padded) / padded
    change = net / len(correct)
    centre = net / padded
    low = min(centre - half, change)
    high = max(centre + half, change)
    return Change(change, (max(low, -1), min(high, 1)))


def score_change(scores: Sequence[float], reference: Sequence[float]) -> Change:
    """Returns the change in the mean score, with its interval over the paired rows."""
    if {*scores, *reference} <= {0, 1}:
        return match_change(list(map(int, scores)), list(map(int, reference)))
    # A mean score is a loss in which each row counts as one token.
    return loss_change(scores, reference, tokens=[1] * len(scores))
