"""Estimates an arm's overhead in each phase, and combines the phases into total time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from adapterbench.stats.disturbance import paired
from adapterbench.stats.estimate import Estimate, mean_of
from adapterbench.stats.pairs import Array, Mask, Pairs
from adapterbench.stats.samples import BASE, Generation, by_category

_JACKKNIFE_GROUPS = 20
# A few generations say little about their own scatter, and their many slices say more. But slices
# miss what a generation shares, so their variance is raised, and weighs as only a few generations.
_SLICE_VARIANCE_FACTOR = 1.5
_MAX_SLICE_WEIGHT = 4
# From this many degrees of freedom on, the variance between generations is used alone if it is
# larger than the weighted mean of the two.
_MIN_JACKKNIFE_FREEDOM = 2


@dataclass(frozen=True)
class PairedTimes:
    """One arm against a reference, usually the base, in one category."""

    total: Estimate
    phases: dict[str, Estimate]
    times: dict[str, float]
    """The arm's seconds by phase: the reference's, times the estimated ratio."""

    @property
    def total_time(self) -> float:
        return sum(self.times.values())


def paired_times(
    generations: Sequence[Generation], arm: str, reference: str = BASE
) -> dict[str, PairedTimes]:
    """Returns the times and overheads of `arm` against `reference`, by category."""
    everything = by_category(generations)
    return {
        name: _estimate(group, arm, reference, own_times(everything[name], reference))
        for name, group in by_category(paired(generations, arm, reference)).items()
    }


def own_times(generations: Sequence[Generation], arm: str) -> dict[str, float]:
    """Returns an arm's seconds by phase in one category, without pairing it with another arm.

    This gives a reference the same time whichever arm is compared with it.
    """
    rows = np.ones(len(generations), dtype=bool)
    return {
        phase: float(Pairs(generations, phase, arm, arm).totals(rows)[0])
        for phase in generations[0].times
    }


def overall(generations: Sequence[Generation], arm: str, reference: str = BASE) -> Estimate:
    """Returns the overhead of `arm` as the mean over the categories."""
    return mean_of([times.total for times in paired_times(generations, arm, reference).values()])


def _estimate(
    generations: Sequence[Generation], arm: str, reference: str, base_times: dict[str, float]
) -> PairedTimes:
    phases = [Pairs(generations, phase, arm, reference) for phase in base_times]
    shares = np.array(list(base_times.values())) / sum(base_times.values())

    def overheads(rows: Mask) -> Array:
        """Returns the overhead of each phase in percent, followed by the total overhead."""
        by_phase = np.array([100 * (np.divide(*pairs.totals(rows)) - 1) for pairs in phases])
        return np.append(by_phase, shares @ by_phase)

    values = overheads(np.ones(len(generations), dtype=bool))
    influences = jackknife(overheads, len(generations)).T
    variances, freedoms = np.array([pairs.scatter() for pairs in phases]).T
    variances = 100**2 * np.append(variances, shares**2 @ variances)
    freedoms = np.append(freedoms, freedoms.sum())
    if not generations[0].lockstep:
        # Without lockstep, noise in an arm's generation is shared by all its slices, so their
        # scatter says nothing about it.
        freedoms[:] = 0
    elif not freedoms[:-1].all() and len(phases) > 1:
        # A phase of one slice is as noisy, in percent, as one slice of the others.
        lone = np.flatnonzero(freedoms[:-1] == 0)
        slice_variances = (variances * (freedoms + 1))[:-1]
        variances[lone] = slice_variances.max()
        freedoms[lone] = freedoms[-1]
        variances[-1] = shares**2 @ variances[:-1]
    *by_phase, total = (
        replace(_moderated_estimate(*parts), allowance=generations[0].allowance)
        for parts in zip(values, influences, variances, freedoms, strict=True)
    )
    estimates = dict(zip(base_times, by_phase, strict=True))
    times = {phase: base_times[phase] * (1 + e.value / 100) for phase, e in estimates.items()}
    return PairedTimes(total, estimates, times)


def _moderated_estimate(
    value: float, influence: Array, slice_variance: float, slice_freedom: float
) -> Estimate:
    """Returns an estimate whose variance is a weighted mean of two, as in a moderated t-test.

    The variance between slices steadies the variance between generations.
    """
    slice_weight = min(slice_freedom, _MAX_SLICE_WEIGHT)
    generation_weight = len(influence) - 1
    freedom = slice_weight + generation_weight
    if not freedom:
        return Estimate(float(value))
    generation_variance = float(influence @ influence)
    variance = (
        slice_weight * _SLICE_VARIANCE_FACTOR * slice_variance
        + generation_weight * generation_variance
    ) / freedom
    if generation_weight < _MIN_JACKKNIFE_FREEDOM and slice_weight:
        return Estimate(float(value), variance=float(variance), degrees_of_freedom=float(freedom))
    if generation_variance > variance:
        variance = generation_variance
        freedom = generation_weight
    return Estimate(
        float(value),
        variance=float(variance),
        degrees_of_freedom=float(freedom),
        influence=tuple(influence.tolist()),
    )


def jackknife(statistic: Callable[[Mask], Array], count: int) -> Array:
    """Returns each generation's influence on a statistic. The squares add up to its variance.

    With many generations, it leaves out groups of consecutive ones, which also covers correlation
    over a longer time.
    """
    if count == 1:
        return np.zeros_like([statistic(np.ones(1, dtype=bool))])
    groups = min(count, _JACKKNIFE_GROUPS)
    group_of = np.arange(count) * groups // count
    replicates = np.array([statistic(group_of != left_out) for left_out in range(groups)])
    return np.asarray((replicates.mean(axis=0) - replicates) * np.sqrt((groups - 1) / groups))
