"""An arm's overhead: each phase is estimated apart, and they recombine into total time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from adapterbench.stats.estimate import Estimate, mean_of
from adapterbench.stats.samples import BASE, Generation, by_category, with_arms
from adapterbench.stats.weights import Array, ambient_weights, discounted_time, robust_weights

Weighting = Callable[[Array, Array, Array], Array]
RowMask = NDArray[np.bool_]

_LIKE_SIZE = 1.2
_JACKKNIFE_GROUPS = 20
# A generation that is left out keeps this much weight. Among hundreds of columns it holds the only
# calm pair of some, and without it a replicate would jump by a disturbance that the estimate itself
# never lets in. Where a single column can move the total, that would make the interval too narrow.
_LEFT_OUT_WEIGHT = 0.25
_SMALL_COLUMN = 0.05
_ONE_SIDED_Z = 3.0
_LONE_GENERATION_FREEDOM = 4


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
    groups = by_category(with_arms(generations, arm, reference))
    tables = {name: TimeTable(group, arm, reference) for name, group in groups.items()}
    # The reference's own time comes from all generations, so that it is one for all arms.
    whole = {
        n: TimeTable(group, reference, reference) for n, group in by_category(generations).items()
    }
    phases = {phase for table in tables.values() for phase in table.phases}
    weightings = {phase: _choose_weighting(list(tables.values()), phase) for phase in phases}
    return {name: _estimate(table, whole[name], weightings) for name, table in tables.items()}


def overall(generations: Sequence[Generation], arm: str, reference: str = BASE) -> Estimate:
    return mean_of([paired.total for paired in compare(generations, arm, reference).values()])


class TimeTable:
    """One category's times: for each phase, a row per generation and a column per slice."""

    def __init__(self, generations: Sequence[Generation], arm: str, reference: str = BASE) -> None:
        def times(phase: str, name: str) -> Array:
            rows = [[t for step in g.times[phase][name] for t in step] for g in generations]
            return np.array(rows, dtype=np.float64).clip(min=1e-9)

        self.phases = {p: (times(p, arm), times(p, reference)) for p in generations[0].times}
        self.lockstep, self.allowance = generations[0].lockstep, generations[0].allowance
        self.all_rows: RowMask = np.ones(len(generations), dtype=bool)
        columns = np.concatenate([base.min(axis=0) for _, base in self.phases.values()])
        is_fine = self.lockstep and columns.max() < _SMALL_COLUMN * columns.sum()
        self.left_out_weight = _LEFT_OUT_WEIGHT if is_fine else 0.0
        self._groups: list[tuple[RowMask, int]] = []
        sizes = np.array([generation.size for generation in generations])
        prompts = np.array([generation.prompt for generation in generations])
        left = self.all_rows.copy()
        while left.any():
            # A long prompt is slow by right, and must not be discounted beside a short one.
            rows = left & (sizes <= _LIKE_SIZE * sizes[left].min())
            self._groups.append((rows, len(set(prompts[rows]))))
            left &= ~rows

    def repeats(self, phase: str, kept: RowMask) -> Iterator[tuple[Array, Array, int]]:
        """The arm's and the base's times for each group of like prompts, and the group's size."""
        arm, base = self.phases[phase]
        for rows, prompts in self._groups:
            if (rows := rows & kept).any():
                yield arm[rows], base[rows], prompts

    def overhead(self, phase: str, weighting: Weighting, kept: RowMask) -> float:
        extra = total = 0.0
        priors = np.where(kept, 1.0, self.left_out_weight)
        for group, prompts in self._groups:
            if (rows := group & (priors > 0)).any():
                arm, base = (times[rows] for times in self.phases[phase])
                weights = prompts * priors[rows].max() * weighting(arm, base, priors[rows, None])
                extra += (weights * (arm - base)).sum()
                total += (weights * base).sum()
        return float(100 * extra / total)

    def discounted(self, phase: str, weighting: Weighting) -> tuple[float, float]:
        """The points of overhead that the weights leave out, and their variance."""
        if weighting is not robust_weights:
            return 0.0, 0.0
        groups = list(self.repeats(phase, self.all_rows))
        times = [n * discounted_time(arm, base).ravel() / len(arm) for arm, base, n in groups]
        whole = self.base_time(phase, self.all_rows) * sum(n for _, _, n in groups)
        points = 100 * np.concatenate(times) / whole
        return float(points.sum()), float(points @ points)

    def base_time(self, phase: str, kept: RowMask) -> float:
        groups = list(self.repeats(phase, kept))
        total = sum(n * (robust_weights(base, base) * base).sum() for _, base, n in groups)
        return float(total / sum(n for _, _, n in groups))


def _choose_weighting(tables: Sequence[TimeTable], phase: str) -> Weighting:
    """Robust weights, unless what they would discount is too one-sided to be noise."""
    discounted = np.concatenate(
        [
            discounted_time(arm, base).ravel()
            for table in tables
            if phase in table.phases
            for arm, base, _ in table.repeats(phase, table.all_rows)
        ]
    )
    one_sided = abs(discounted.sum()) > _ONE_SIDED_Z * np.sqrt((discounted**2).sum())
    return ambient_weights if one_sided else robust_weights


def _estimate(table: TimeTable, whole: TimeTable, weightings: dict[str, Weighting]) -> PairedTimes:
    base_times = np.array([whole.base_time(phase, whole.all_rows) for phase in table.phases])
    shares = base_times / base_times.sum()

    def overheads(kept: RowMask) -> Array:
        """By phase, and last in total."""
        by_phase = np.array([table.overhead(p, weightings[p], kept) for p in table.phases])
        return np.append(by_phase, shares @ by_phase)

    values = overheads(table.all_rows)
    if len(table.all_rows) > 1:
        influence = jackknife(overheads, len(table.all_rows), table.left_out_weight).T
        estimates = (
            Estimate(float(value), float(moves @ moves), len(moves) - 1, tuple(moves.tolist()))
            for value, moves in zip(values, influence, strict=True)
        )
    else:
        variances, freedom = _within_one_generation(table, shares)
        estimates = (
            Estimate(float(value), None if variances is None else float(variances[i]), freedom)
            for i, value in enumerate(values)
        )
    left_out = [table.discounted(phase, weightings[phase]) for phase in table.phases]
    points, scatter = np.array(left_out).T
    left_out.append((float(shares @ points), float(shares**2 @ scatter)))
    *phases, total = (
        replace(
            estimate, allowance=table.allowance, discounted=pair[0], discounted_variance=pair[1]
        )
        for estimate, pair in zip(estimates, left_out, strict=True)
    )
    return PairedTimes(
        total,
        dict(zip(table.phases, phases, strict=True)),
        {p: float(base_times[i] * (1 + values[i] / 100)) for i, p in enumerate(table.phases)},
    )


def jackknife(statistic: Callable[[RowMask], Array], count: int, stays: float = 0.0) -> Array:
    """Leaves out whole generations, since the steps within one are correlated.

    With many, it leaves out runs of consecutive ones, which also covers slower correlation.
    `stays` is the weight that the statistic still gives to those left out.
    """
    groups = min(count, _JACKKNIFE_GROUPS)
    group_of = np.arange(count) * groups // count
    replicates = np.array([statistic(group_of != left_out) for left_out in range(groups)])
    in_full = (groups - 1 + stays) / ((groups - 1) * (1 - stays))
    moves = in_full * (replicates.mean(axis=0) - replicates)
    return np.asarray(moves * np.sqrt((groups - 1) / groups))


def _within_one_generation(table: TimeTable, shares: Array) -> tuple[Array | None, int]:
    """With nothing to leave out, the scatter between slices has to serve, on few degrees."""
    pairs = [(arm[0], base[0]) for arm, base in table.phases.values()]
    freedom = sum(len(base) - 1 for _, base in pairs)
    if not (freedom and table.lockstep):
        return None, 1
    logs = [np.log(arm / base) for arm, base in pairs]
    noise = sum(((ratios - ratios.mean()) ** 2).sum() for ratios in logs) / freedom
    by_phase = np.array([100**2 * noise * (a**2).sum() / b.sum() ** 2 for a, b in pairs])
    return np.append(by_phase, shares**2 @ by_phase), min(freedom, _LONE_GENERATION_FREEDOM)
