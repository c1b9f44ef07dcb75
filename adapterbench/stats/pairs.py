"""The total time of two arms in one phase, from the pairs of slices that nothing disturbed.

With no disturbed pair, these are plain sums. The arrays have a row for each generation, and a
column for each slice of each step.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from adapterbench.stats.samples import Generation

Array = NDArray[np.float64]
Mask = NDArray[np.bool_]
Labels = NDArray[np.intp]

_LIKE_SIZE = 1.2
# A stall is time beyond this multiple of what nine slices in ten take beside their partners.
_STALL, _USUAL = 1.5, 0.9


class Pairs:
    """A dropped pair is made up for by the kept ones at the same place in a step.

    A long slice is disturbed more often, so dropping alone would lose an arm's stalls. What a
    slice's wait cannot explain of a stall therefore counts, whether its pair is kept or not.
    """

    def __init__(
        self, generations: Sequence[Generation], phase: str, arm: str, reference: str
    ) -> None:
        sides = arm, reference
        times = np.array([[g.slices(phase, name) for g in generations] for name in sides]).clip(
            1e-9
        )
        waits = np.zeros_like(times)
        for side, name in enumerate(sides):
            for row, generation in enumerate(generations):
                lost = generation.waits_of(phase, name)
                waits[side, row, list(lost)] = list(lost.values())
        self._kept: Mask = np.asarray(~waits.any(axis=0))
        if not self._kept.any():
            # No result shows such a figure: see `is_too_disturbed`.
            self._kept[:] = True
        partners = times[::-1]
        usual = np.quantile((times / partners)[:, self._kept], _USUAL, axis=1, method="lower")
        self._stalls = (times - waits - _STALL * usual[:, None, None] * partners).clip(0)
        self._times = times - self._stalls
        self._groups = _of_like_size(generations)
        self._prompts = np.array([generation.prompt for generation in generations])
        steps = generations[0].times[phase][arm]
        self._places: Labels = np.concatenate([np.arange(len(step)) for step in steps])

    def by_column(self, rows: Mask) -> Array:
        """The seconds of the arm and of the reference, in a mean generation among these rows."""
        weights, row_weights = self._weights(rows)
        return np.asarray((weights * self._times + row_weights * self._stalls).sum(axis=1))

    def totals(self, rows: Mask) -> Array:
        return np.asarray(self.by_column(rows).sum(axis=1))

    def scatter(self) -> tuple[float, int]:
        """The variance of their ratio by the scatter of its slices, and its degrees of freedom."""
        rows = np.ones(len(self._groups), dtype=bool)
        (weights, row_weights), (arm, reference) = self._weights(rows), self.totals(rows)
        times, stalls = (
            both[0] - arm / reference * both[1] for both in (self._times, self._stalls)
        )
        # A cost that comes back at the same place is no noise.
        columns = self._groups[:, None] * len(self._places) + np.arange(len(self._places))
        levels = [columns, self._strata(), np.zeros_like(columns)]
        errors = weights * _residuals(times, self._kept, levels)
        errors += row_weights * _residuals(stalls, np.ones_like(self._kept), levels)
        # Slices that follow each other may share their noise, so stretches of them are the units.
        starts = np.arange(0, len(self._places), math.isqrt(len(self._places)))
        stretches = np.add.reduceat(errors, starts, axis=1)
        # The ratio follows a pair that holds most of the time, which so hides its own noise.
        is_one_pair = len(rows) == 1 and (weights * self._times[1]).max() > reference / 2
        freedom = 0 if is_one_pair else int(self._kept.sum()) - 1
        return float((stretches**2).sum() / reference**2), freedom

    def _strata(self) -> Labels:
        return np.asarray(self._groups[:, None] * len(self._places) + self._places)

    def _weights(self, rows: Mask) -> tuple[Array, Array]:
        """For each kept pair, and for each row as a whole. Every prompt counts alike."""
        kept = self._kept & rows[:, None]
        if not kept.any():
            return self._weights(np.ones_like(rows))
        row_weights = np.zeros((len(rows), 1))
        for group in np.unique(self._groups[kept.any(axis=1)]):
            members = rows & (self._groups == group)
            row_weights[members] = len(set(self._prompts[self._groups == group])) / members.sum()
        row_weights /= row_weights.sum()
        due, strata = np.broadcast_to(row_weights, kept.shape), self._strata()
        weights = kept * _summed(due, strata) / _summed(kept, strata).clip(1)
        # Where a place has no pair left, the others of its group stand in.
        groups = np.broadcast_to(self._groups[:, None], kept.shape)
        return weights * _summed(due, groups) / _summed(weights, groups).clip(1e-12), row_weights


def _of_like_size(generations: Sequence[Generation]) -> Labels:
    """A short prompt must not stand in for a long one."""
    sizes = np.array([generation.size for generation in generations])
    groups = np.full(len(sizes), -1)
    while (left := groups < 0).any():
        groups[left & (sizes <= _LIKE_SIZE * sizes[left].min())] = groups.max() + 1
    return groups


def _summed(values: Array | Mask, labels: Labels) -> Array:
    """For each cell, the sum over all cells with its label."""
    return np.asarray(np.bincount(labels.ravel(), values.ravel())[labels])


def _residuals(values: Array, counted: Mask, levels: Sequence[Labels]) -> Array:
    """Each value less the mean of its like, at the finest level where it has a like."""
    residuals = np.zeros_like(values)
    for labels in reversed(levels):
        count = _summed(counted, labels)
        apart = values - _summed(values * counted, labels) / count.clip(1)
        residuals = np.where(count > 1, apart * np.sqrt(count / (count - 1).clip(1)), residuals)
    return residuals
