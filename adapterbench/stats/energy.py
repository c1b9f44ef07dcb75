"""Turns readings of energy into figures. A counter may be frozen, or may have wrapped round."""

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
    """The readings over one block, in which an arm did the same work `runs` times."""

    seconds: float = 0.0
    joules: dict[str, float] = field(default_factory=dict)
    """The energy that each component, such as the GPU, used."""
    runs: int = 1

    def sound(self, component: str) -> bool:
        """Returns whether the component's reading is plausible: above zero, and not huge."""
        return 0 < self.joules.get(component, math.nan) < _MOST_WATTS * self.seconds

    def per_run(self, components: Sequence[str]) -> dict[str, float]:
        return {name: self.joules[name] / self.runs for name in components}


Round = Mapping[str, Window]
"""A window for each block, by its name, which is usually an arm's. They are measured in turn."""


def sound_part(rounds: Sequence[Round]) -> tuple[list[str], list[Round]]:
    """Returns the components that were sound in most rounds, and the rounds where all were."""

    def counted(round_: Round, component: str) -> bool:
        return all(window.sound(component) for window in round_.values())

    seen = dict.fromkeys(name for round_ in rounds for w in round_.values() for name in w.joules)
    kept = [
        name for name in seen if 2 * sum(counted(round_, name) for round_ in rounds) > len(rounds)
    ]
    return kept, [round_ for round_ in rounds if all(counted(round_, name) for name in kept)]


def mean_joules(rounds: Sequence[Round], block: str, components: Sequence[str]) -> dict[str, float]:
    runs = [round_[block].per_run(components) for round_ in rounds]
    return {name: fmean(run[name] for run in runs) for name in components}


def energy_overhead(
    rounds: Sequence[Round], arm: str, base: str, components: Sequence[str]
) -> Estimate:
    """Returns the overhead in energy, from the ratio of the sums over the rounds.

    Its error comes from how the rounds scatter about that ratio.
    """
    arm_joules = [sum(round_[arm].per_run(components).values()) for round_ in rounds]
    base_joules = [sum(round_[base].per_run(components).values()) for round_ in rounds]
    ratio = sum(arm_joules) / sum(base_joules)
    if len(rounds) < 2:
        return Estimate(100 * (ratio - 1))
    scatter = variance(
        100 * (a - ratio * b) / fmean(base_joules)
        for a, b in zip(arm_joules, base_joules, strict=True)
    )
    return Estimate(
        100 * (ratio - 1), variance=scatter / len(rounds), degrees_of_freedom=len(rounds) - 1
    )
