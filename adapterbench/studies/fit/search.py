"""Finds the largest batch that fits, with few runs of the model."""

import math
from collections.abc import Callable
from itertools import pairwise

LARGEST_BATCH = 4096


def largest_batch(peak_at: Callable[[int], float], limit: float) -> int:
    """Returns the largest batch whose peak is within `limit`, from 0 to `LARGEST_BATCH`.

    A peak is the highest of several sums that grow linearly with the batch, so it is convex. The
    line through two batches then lies below the peak outside them, and bounds the answer.
    """
    if (first := peak_at(1)) > limit:
        return 0
    peaks = {1: first}
    guess = 2
    while guess not in peaks:
        peaks[guess] = peak_at(guess)
        bounds = [LARGEST_BATCH, *(size - 1 for size, peak in peaks.items() if peak > limit)]
        for (small, low), (large, high) in pairwise(sorted(peaks.items())):
            if high > low and (low > limit or high <= limit):
                bounds.append(small + math.floor((limit - low) * (large - small) / (high - low)))
        largest_known_to_fit = max(size for size, peak in peaks.items() if peak <= limit)
        guess = max(min(bounds), largest_known_to_fit)
    return guess
