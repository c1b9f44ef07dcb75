"""Runs several arms on one input, taking turns. It knows nothing of models."""

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from adapterbench.stats.samples import Steps
from adapterbench.worker.timing.turns import Turns

Times = dict[str, dict[str, Steps]]
"""The step times, by phase and then by arm."""

# An arm starts its turn on caches that the others have used, which costs about 0.1 ms. On a step
# of a few milliseconds, that would make every overhead look smaller.
SHORTEST_TURN_S = 0.02


@dataclass(frozen=True)
class Scheduler:
    pairing: str
    """With "step" the arms take turns within a run, and with "run" each runs to its end."""
    rng: random.Random = field(default_factory=random.Random)
    """It is not seeded, since a fixed order of turns would repeat its accidents in every run."""
    shortest_turn: float = 0.0
    """In seconds. Quicker steps are taken several to a turn."""

    def run(self, runs: Mapping[str, Turns]) -> tuple[Times, dict[str, Any]]:
        """Returns the times by phase and arm, and each arm's output."""
        waiting = list(runs.values())
        stride = 1 if self.pairing == "step" else math.inf
        try:
            while waiting:
                # The order changes each round, so that no arm gains from its place or neighbour.
                self.rng.shuffle(waiting)
                for run in waiting:
                    run.advance(stride)
                stride = self._stride(waiting)
                waiting = [run for run in waiting if not run.done]
        finally:
            for run in waiting:
                run.close()
        return _by_phase(runs), {name: run.output for name, run in runs.items()}

    def _stride(self, runs: list[Turns]) -> int:
        """Returns how many steps every arm takes in its next turn."""
        # A step that is cut into slices is long enough.
        if any(len(run.last_step) != 1 for run in runs):
            return 1
        quickest = min(run.last_step[0] for run in runs)
        return max(1, round(self.shortest_turn / max(quickest, 1e-6)))


def _by_phase(runs: Mapping[str, Turns]) -> Times:
    """Returns the times by phase and arm, after checking that all arms took the same steps."""
    shapes = {
        name: {phase: [len(step) for step in steps] for phase, steps in run.steps.items()}
        for name, run in runs.items()
    }
    first, expected = next(iter(shapes.items()))
    for name, shape in shapes.items():
        if shape != expected:
            raise RuntimeError(f"{name} and {first} did unequal work, so they cannot be compared")
    return {phase: {name: run.steps[phase] for name, run in runs.items()} for phase in expected}
