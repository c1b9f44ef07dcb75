"""How much of the base's time an arm adds inside each of some modules. The parts add up."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from adapterbench.stats.compare import RowMask, TimeTable, jackknife
from adapterbench.stats.estimate import Estimate, mean_of
from adapterbench.stats.samples import Generation, by_category
from adapterbench.stats.weights import Array, robust_weights

_LEAST_SD_POINTS = 0.005


@dataclass(frozen=True)
class _Category:
    base_time: float
    values: Array
    """Percent, by module."""
    influence: Array | None


class Attribution:
    """`inside` repeats the steps of `whole`, with the time in each module as a slice."""

    def __init__(
        self,
        whole: Sequence[Generation],
        inside: Sequence[Generation],
        phases: Collection[str],
        arm: str,
    ) -> None:
        groups = by_category(inside)
        self._share = whole[0].allowance.share if whole else 0.0
        self._categories = {
            name: _category(TimeTable(group, arm), groups[name], present, arm)
            for name, group in by_category(whole).items()
            if (present := [phase for phase in phases if phase in group[0].times])
        }

    def base_times(self) -> dict[str, float]:
        return {name: category.base_time for name, category in self._categories.items()}

    def part(self, modules: Sequence[int]) -> Estimate | None:
        """The mean over categories, like an overhead. None if none of them has these phases."""
        if not self._categories:
            return None
        mean = mean_of([_sum(category, list(modules)) for category in self._categories.values()])
        # The usual allowance has a fixed part that stands for a whole model.
        return replace(mean, between_runs=max(self._share * abs(mean.value), _LEAST_SD_POINTS))


def _category(
    whole: TimeTable, inside: Sequence[Generation], phases: list[str], arm: str
) -> _Category:
    table, modules = TimeTable(inside, arm), len(inside[0].times[phases[0]][arm][0])

    def percents(kept: RowMask) -> Array:
        extra, base_time = np.zeros(modules), 0.0
        for phase in phases:
            groups = list(table.repeats(phase, kept))
            for times, base, prompts in groups:
                by_column = (robust_weights(times, base) * (times - base)).sum(axis=0)
                weight = prompts / sum(count for _, _, count in groups)
                extra += weight * by_column.reshape(-1, modules).sum(axis=0)
            base_time += whole.base_time(phase, kept)
        return 100 * extra / base_time

    return _Category(
        sum(whole.base_time(phase, whole.all_rows) for phase in phases),
        percents(table.all_rows),
        jackknife(percents, len(inside)) if len(inside) > 1 else None,
    )


def _sum(category: _Category, modules: list[int]) -> Estimate:
    value = float(category.values[modules].sum())
    if category.influence is None:
        return Estimate(value)
    moves = category.influence[:, modules].sum(axis=1)
    return Estimate(value, float(moves @ moves), len(moves) - 1, tuple(moves.tolist()))
