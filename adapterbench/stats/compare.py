"""An arm's overhead: each phase is estimated apart, and they recombine into total time."""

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
_SHARED_WITHIN = 1.5
_WORTH_OF_SLICES = 4
# From this many degrees of freedom on, generations that scatter more than that have the last word.
_ENOUGH_TO_STAND = 2


@dataclass(frozen=True)
class PairedTimes:
    """One arm against a reference, usually the base, in one category."""

    total: Estimate
    phases: dict[str, Estimate]
    times: dict[str, float]
    """The arm's seconds by phase: the base's, times the estimated ratio."""

    @property
    def total_time(self) -> float:
        return sum(self.times.values())


def compare(
    generations: Sequence[Generation], arm: str, reference: str = BASE
) -> dict[str, PairedTimes]:
    """By category."""
    everything = by_category(generations)
    return {
        name: _estimate(group, arm, reference, own_times(everything[name], reference))
        for name, group in by_category(paired(generations, arm, reference)).items()
    }


def own_times(generations: Sequence[Generation], arm: str) -> dict[str, float]:
    """By phase, in one category. So a reference has one time, whichever arm is set against it."""
    rows = np.ones(len(generations), dtype=bool)
    return {p: float(Pairs(generations, p, arm, arm).totals(rows)[0]) for p in generations[0].times}


def overall(generations: Sequence[Generation], arm: str, reference: str = BASE) -> Estimate:
    return mean_of([times.total for times in compare(generations, arm, reference).values()])


def _estimate(
    generations: Sequence[Generation], arm: str, reference: str, base_times: dict[str, float]
) -> PairedTimes:
    phases = [Pairs(generations, phase, arm, reference) for phase in base_times]
    shares = np.array(list(base_times.values())) / sum(base_times.values())

    def overheads(rows: Mask) -> Array:
        """By phase, and last in total."""
        by_phase = np.array([100 * (np.divide(*pairs.totals(rows)) - 1) for pairs in phases])
        return np.append(by_phase, shares @ by_phase)

    values = overheads(np.ones(len(generations), dtype=bool))
    moves = jackknife(overheads, len(generations)).T
    variances, freedoms = np.array([pairs.scatter() for pairs in phases]).T
    variances = 100**2 * np.append(variances, shares**2 @ variances)
    freedoms = np.append(freedoms, freedoms.sum())
    if not generations[0].lockstep:
        # Whatever befell an arm's whole generation is then in all its slices.
        freedoms[:] = 0
    elif not freedoms[:-1].all() and len(phases) > 1:
        # A phase of one slice is as noisy, in percent, as one slice of the others.
        lone = np.flatnonzero(freedoms[:-1] == 0)
        variances[lone], freedoms[lone] = (variances * (freedoms + 1))[:-1].max(), freedoms[-1]
        variances[-1] = shares**2 @ variances[:-1]
    *by_phase, total = (
        replace(_moderated(*parts), allowance=generations[0].allowance)
        for parts in zip(values, moves, variances, freedoms, strict=True)
    )
    estimates = dict(zip(base_times, by_phase, strict=True))
    times = {phase: base_times[phase] * (1 + e.value / 100) for phase, e in estimates.items()}
    return PairedTimes(total, estimates, times)


def _moderated(value: float, moves: Array, among_slices: float, slices_freedom: float) -> Estimate:
    """The scatter between generations, steadied by that between slices, as in a moderated t."""
    worth, own = min(slices_freedom, _WORTH_OF_SLICES), len(moves) - 1
    if not worth + own:
        return Estimate(float(value))
    among_generations = float(moves @ moves)
    variance = (worth * _SHARED_WITHIN * among_slices + own * among_generations) / (worth + own)
    if own < _ENOUGH_TO_STAND and worth:
        return Estimate(float(value), float(variance), float(worth + own))
    if among_generations > variance:
        variance, worth = among_generations, 0
    return Estimate(float(value), float(variance), float(worth + own), tuple(moves.tolist()))


def jackknife(statistic: Callable[[Mask], Array], count: int) -> Array:
    """How each generation moves a statistic. The squares add up to its variance.

    With many, it leaves out runs of consecutive ones, which also covers slower correlation.
    """
    if count == 1:
        return np.zeros_like([statistic(np.ones(1, dtype=bool))])
    groups = min(count, _JACKKNIFE_GROUPS)
    group_of = np.arange(count) * groups // count
    replicates = np.array([statistic(group_of != left_out) for left_out in range(groups)])
    return np.asarray((replicates.mean(axis=0) - replicates) * np.sqrt((groups - 1) / groups))
