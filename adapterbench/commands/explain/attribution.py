"""The time that an arm adds inside each module, and the modules grouped by type or by layer.

Each part is in percent of the base's time, so the parts add up.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from adapterbench.stats.estimate import Estimate, mean_of
from adapterbench.stats.overhead import jackknife, own_times
from adapterbench.stats.pairs import Array, Mask, Pairs
from adapterbench.stats.samples import BASE, Generation, by_category

# The least standard deviation between runs that a part is given, in percentage points.
_LEAST_SD_POINTS = 0.005

Groups = dict[str, list[int]]
"""The indices of the modules in each group, by the group's name."""


@dataclass(frozen=True)
class _Category:
    base_time: float
    values: Array
    """The extra time in each module, in percent of the base's time."""
    influence: Array | None
    """How each sample of the jackknife moves those values. It is None for one generation."""


class Attribution:
    """Estimates the overhead that an arm has inside any set of modules, in some phases.

    `inside` repeats the steps of `whole`, with the time in each module as a slice.
    """

    def __init__(
        self,
        whole: Sequence[Generation],
        inside: Sequence[Generation],
        phases: Collection[str],
        arm: str,
    ) -> None:
        groups = by_category(inside)
        self._share = whole[0].allowance.share if whole else 0.0
        self._categories: dict[str, _Category] = {}
        for name, group in by_category(whole).items():
            present = [phase for phase in phases if phase in group[0].times]
            if present:
                self._categories[name] = _category(group, groups[name], present, arm)

    def base_times(self) -> dict[str, float]:
        return {name: category.base_time for name, category in self._categories.items()}

    def part(self, modules: Sequence[int]) -> Estimate | None:
        """Returns the overhead inside these modules, as a mean over categories like any overhead.

        Returns None if no category has these phases.
        """
        if not self._categories:
            return None
        mean = mean_of([_sum(category, list(modules)) for category in self._categories.values()])
        # The allowance for noise between runs is a share of the overhead and some fixed points.
        # Those points stand for a whole model, so only the share is used.
        return replace(mean, between_runs=max(self._share * abs(mean.value), _LEAST_SD_POINTS))


def _category(
    whole: Sequence[Generation], inside: Sequence[Generation], phases: list[str], arm: str
) -> _Category:
    modules = len(inside[0].times[phases[0]][arm][0])
    parts = [Pairs(inside, phase, arm, BASE) for phase in phases]
    base_time = sum(own_times(whole, BASE)[phase] for phase in phases)

    def percents(rows: Mask) -> Array:
        extras = (np.subtract(*pairs.by_column(rows)) for pairs in parts)
        extra = sum(columns.reshape(-1, modules).sum(axis=0) for columns in extras)
        return np.asarray(100 * extra / base_time)

    values = percents(np.ones(len(inside), dtype=bool))
    influence = jackknife(percents, len(inside)) if len(inside) > 1 else None
    return _Category(base_time=base_time, values=values, influence=influence)


def _sum(category: _Category, modules: list[int]) -> Estimate:
    value = float(category.values[modules].sum())
    if category.influence is None:
        return Estimate(value)
    moves = category.influence[:, modules].sum(axis=1)
    return Estimate(value, float(moves @ moves), len(moves) - 1, tuple(moves.tolist()))


def by_type(names: Sequence[str]) -> Groups:
    """Returns the indices of the modules of each type.

    A type is the name's last word. If that word has two meanings, it is all that follows the layer.
    """
    # "model.layers.3.mlp.up_proj" has the path "mlp.up_proj" and the word "up_proj".
    paths = [re.sub(r"^(.*\.)?\d+\.(?=.*[^\d.])", "", name) for name in names]
    words = {path: re.sub(r"^.*\.(?=\d*[^\d.])", "", path) for path in paths}
    meanings = Counter(words.values())
    return _groups(words[path] if meanings[words[path]] == 1 else path for path in paths)


def by_layer(names: Sequence[str]) -> Groups:
    """Returns the indices of the modules in each layer.

    A layer is the name up to its first number. A module outside all layers stands alone.
    """
    return _groups(re.sub(r"(^|\.)(\d+)\..*", r"\1\2", name, count=1) for name in names)


def _groups(keys: Iterable[str]) -> Groups:
    groups: Groups = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    return groups
