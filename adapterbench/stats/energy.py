"""Readings of energy become figures. A counter may be frozen, or may have wrapped round."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, variance

from adapterbench.stats.estimate import Estimate

JOULES_PER_KWH = 3.6e6
# NVML's counter moves about every 100 ms.
SHORTEST_WINDOW_S = 0.8
_MOST_WATTS = 50_000


@dataclass
class Window:
    seconds: float = 0.0
    joules: dict[str, float] = field(default_factory=dict)
    """By component."""
    runs: int = 1

    def sound(self, component: str) -> bool:
        return 0 < self.joules.get(component, math.nan) < _MOST_WATTS * self.seconds

    def per_run(self, components: Sequence[str]) -> dict[str, float]:
        return {name: self.joules[name] / self.runs for name in components}


Round = Mapping[str, Window]
"""A block of each kind, one after another."""


def sound_part(rounds: Sequence[Round]) -> tuple[list[str], list[Round]]:
    """The components that counted in most rounds, and the rounds in which all of those did."""

    def counted(one: Round, component: str) -> bool:
        return all(window.sound(component) for window in one.values())

    seen = dict.fromkeys(name for one in rounds for w in one.values() for name in w.joules)
    kept = [name for name in seen if 2 * sum(counted(one, name) for one in rounds) > len(rounds)]
    return kept, [one for one in rounds if all(counted(one, name) for name in kept)]


def mean_joules(rounds: Sequence[Round], block: str, components: Sequence[str]) -> dict[str, float]:
    runs = [one[block].per_run(components) for one in rounds]
    return {name: fmean(run[name] for run in runs) for name in components}


def energy_overhead(
    rounds: Sequence[Round], arm: str, base: str, components: Sequence[str]
) -> Estimate:
    """The ratio of the sums. Its error comes from how the rounds scatter about that ratio."""
    joules, other = (
        [sum(one[block].per_run(components).values()) for one in rounds] for block in (arm, base)
    )
    ratio = sum(joules) / sum(other)
    if len(rounds) < 2:
        return Estimate(100 * (ratio - 1))
    scatter = variance(
        100 * (a - ratio * b) / fmean(other) for a, b in zip(joules, other, strict=True)
    )
    return Estimate(100 * (ratio - 1), scatter / len(rounds), len(rounds) - 1)
