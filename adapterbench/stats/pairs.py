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

_SIMILAR_SIZE_RATIO = 1.2
# A stall is the time by which a slice exceeds this multiple of its usual time. The usual time is
# what nine slices in ten stay within, relative to the same slice of the other arm.
_STALL_FACTOR = 1.5
_USUAL_QUANTILE = 0.9


class Pairs:
    """The slices of an arm and its reference in one phase, paired up.

    A disturbed pair is dropped, and the kept ones at the same place in a step stand in for it.

    A long slice is disturbed more often, so dropping alone would lose an arm's stalls. The part of
    a stall that the slice's wait cannot explain therefore counts, whether its pair is kept or not.
    """

    def __init__(
        self, generations: Sequence[Generation], phase: str, arm: str, reference: str
    ) -> None:
        sides = arm, reference
        slices = [[g.slices(phase, name) for g in generations] for name in sides]
        times = np.array(slices).clip(min=1e-9)
        waits = np.zeros_like(times)
        for side, name in enumerate(sides):
            for row, generation in enumerate(generations):
                lost = generation.waits_of(phase, name)
                waits[side, row, list(lost)] = list(lost.values())
        self._kept: Mask = np.asarray(~waits.any(axis=0))
        if not self._kept.any():
            # This only keeps the sums defined. `is_too_disturbed` keeps them out of any result.
            self._kept[:] = True
        partners = times[::-1]
        ratios = (times / partners)[:, self._kept]
        usual = np.quantile(ratios, _USUAL_QUANTILE, axis=1, method="lower")
        self._stalls = (times - waits - _STALL_FACTOR * usual[:, None, None] * partners).clip(min=0)
        self._times = times - self._stalls
        self._groups = _size_groups(generations)
        self._prompts = np.array([generation.prompt for generation in generations])
        steps = generations[0].times[phase][arm]
        self._places: Labels = np.concatenate([np.arange(len(step)) for step in steps])

    def by_column(self, rows: Mask) -> Array:
        """Returns the seconds of both arms for each slice, in a mean generation of these rows."""
        weights, row_weights = self._weights(rows)
        return np.asarray((weights * self._times + row_weights * self._stalls).sum(axis=1))

    def totals(self, rows: Mask) -> Array:
        """Returns the seconds of the arm and the reference, in a mean generation of these rows."""
        return np.asarray(self.by_column(rows).sum(axis=1))

    def scatter(self) -> tuple[float, int]:
        """Returns the ratio's variance from the scatter of slices, and its degrees of freedom."""
        rows = np.ones(len(self._groups), dtype=bool)
        weights, row_weights = self._weights(rows)
        arm, reference = self.totals(rows)
        ratio = arm / reference
        # These are how far the arm's time in each pair lies from what the ratio predicts.
        times = self._times[0] - ratio * self._times[1]
        stalls = self._stalls[0] - ratio * self._stalls[1]
        # A cost that recurs at the same place is not noise.
        columns = self._groups[:, None] * len(self._places) + np.arange(len(self._places))
        levels = [columns, self._strata(), np.zeros_like(columns)]
        errors = weights * _residuals(times, self._kept, levels)
        errors += row_weights * _residuals(stalls, np.ones_like(self._kept), levels)
        # Slices that follow each other may share their noise, so stretches of them are the units.
        starts = np.arange(0, len(self._places), math.isqrt(len(self._places)))
        stretches = np.add.reduceat(errors, starts, axis=1)
        # If one pair is over half the time, the ratio follows it and its noise cannot be estimated.
        is_one_pair = len(rows) == 1 and (weights * self._times[1]).max() > reference / 2
        freedom = 0 if is_one_pair else int(self._kept.sum()) - 1
        return float((stretches**2).sum() / reference**2), freedom

    def _strata(self) -> Labels:
        """Labels each pair by its prompt's size group and its place in a step."""
        return np.asarray(self._groups[:, None] * len(self._places) + self._places)

    def _weights(self, rows: Mask) -> tuple[Array, Array]:
        """Returns a weight for each kept pair and for each whole row. All prompts count alike."""
        kept = self._kept & rows[:, None]
        if not kept.any():
            return self._weights(np.ones_like(rows))
        row_weights = np.zeros((len(rows), 1))
        for group in np.unique(self._groups[kept.any(axis=1)]):
            members = rows & (self._groups == group)
            row_weights[members] = len(set(self._prompts[self._groups == group])) / members.sum()
        row_weights /= row_weights.sum()
        # The kept pairs of a stratum share the weight that all its pairs would have had.
        full_weights = np.broadcast_to(row_weights, kept.shape)
        strata = self._strata()
        kept_counts = _sum_by_label(kept, strata).clip(min=1)
        weights = kept * _sum_by_label(full_weights, strata) / kept_counts
        # Where a place has no pair left, the others of its group stand in.
        groups = np.broadcast_to(self._groups[:, None], kept.shape)
        kept_weights = _sum_by_label(weights, groups).clip(min=1e-12)
        return weights * _sum_by_label(full_weights, groups) / kept_weights, row_weights


def _size_groups(generations: Sequence[Generation]) -> Labels:
    """Groups generations by size, since a short prompt must not stand in for a long one."""
    sizes = np.array([generation.size for generation in generations])
    groups = np.full(len(sizes), -1)
    while (ungrouped := groups < 0).any():
        is_similar = sizes <= _SIMILAR_SIZE_RATIO * sizes[ungrouped].min()
        groups[ungrouped & is_similar] = groups.max() + 1
    return groups


def _sum_by_label(values: Array | Mask, labels: Labels) -> Array:
    """Returns, for each cell, the sum over all cells that have its label."""
    return np.asarray(np.bincount(labels.ravel(), values.ravel())[labels])


def _residuals(values: Array, counted: Mask, levels: Sequence[Labels]) -> Array:
    """Returns each value minus the mean of the counted values that share its label.

    `levels` runs from fine to coarse. Each value uses the finest level at which more than one
    counted value has its label.
    """
    residuals = np.zeros_like(values)
    for labels in reversed(levels):
        count = _sum_by_label(counted, labels)
        deviations = values - _sum_by_label(values * counted, labels) / count.clip(min=1)
        bessel_correction = np.sqrt(count / (count - 1).clip(min=1))
        residuals = np.where(count > 1, deviations * bessel_correction, residuals)
    return residuals
