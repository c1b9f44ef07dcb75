"""Raw timings, and the words for their parts.

- An arm is a model under comparison. The others are timed against a reference, usually the base.
- A generation is one input, run once by every arm, even in a task that generates no text.
- A category is a named group of inputs, which gets figures of its own.
- A generation has phases, such as prefill and decode. A phase has steps, such as one for each
  token, and a step may be cut into slices, which are timed one by one.
- A pair is the same slice of two arms.
- A wait is time that a slice lost because it had no core to run on.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from adapterbench.stats.estimate import ASSUMED, Allowance

BASE = "base"
PREFILL, DECODE = "prefill", "decode"
"""The phases that yield the first token and the later ones."""

Steps = list[list[float]]
"""Seconds, by step and then by slice of that step. A step that was not cut has one slice."""

Waits = dict[int, float]
"""The seconds that each disturbed slice lost, by its place among all slices of its phase."""


@dataclass(frozen=True)
class Generation:
    """One input, run once by every arm."""

    category: str
    prompt: int
    """The input's place in its category."""
    size: int
    """How large the input is. Only inputs of similar size count as repeats of each other."""
    times: dict[str, dict[str, Steps]]
    """The step times, by phase and then by arm."""
    lockstep: bool = True
    """Whether the arms took turns within it, and each slice was timed on its own."""
    allowance: Allowance = ASSUMED
    """The scatter between runs on the machine that timed it."""
    waits: dict[str, dict[str, Waits]] = field(default_factory=dict)
    """The waits, by phase and then by arm. It is empty where the system gives no evidence."""

    @property
    def arms(self) -> list[str]:
        """The names of the arms that ran. The first is the reference."""
        return list(next(iter(self.times.values())))

    @property
    def steps(self) -> int:
        return sum(len(by_arm[self.arms[0]]) for by_arm in self.times.values())

    @property
    def tokens(self) -> int | None:
        """The number of tokens generated, or None in a task that generates none."""
        counts = [len(self.times[p][self.arms[0]]) for p in (PREFILL, DECODE) if p in self.times]
        return sum(counts) or None

    def slices(self, phase: str, arm: str) -> list[float]:
        return [seconds for step in self.times[phase][arm] for seconds in step]

    def waits_of(self, phase: str, arm: str) -> Waits:
        return self.waits.get(phase, {}).get(arm, {})

    def total(self, arm: str) -> float:
        return sum(sum(step) for by_arm in self.times.values() for step in by_arm[arm])

    def only(self, arms: Collection[str]) -> "Generation":
        """Returns the generation as if only these arms had run."""

        def of_these(by_phase: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
            return {
                phase: {arm: value for arm, value in by_arm.items() if arm in arms}
                for phase, by_arm in by_phase.items()
            }

        return replace(self, times=of_these(self.times), waits=of_these(self.waits))


def with_arms(generations: Iterable[Generation], *arms: str) -> list[Generation]:
    """Returns the generations in which all these arms ran, since an arm may sit some out."""
    return [generation for generation in generations if set(arms) <= set(generation.arms)]


def by_category(generations: Iterable[Generation]) -> dict[str, list[Generation]]:
    groups: dict[str, list[Generation]] = {}
    for generation in generations:
        groups.setdefault(generation.category, []).append(generation)
    return groups
