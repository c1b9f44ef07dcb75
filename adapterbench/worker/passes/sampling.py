"""Decides which prompt is timed next, and when to stop."""

import math
import time
from collections.abc import Callable, Iterator, Mapping

from adapterbench.experiment.settings import BenchmarkConfig
from adapterbench.schema.messages import StopReason
from adapterbench.stats.samples import Generation
from adapterbench.stats.stopping import PILOT_ROUNDS, growth_needed

ROUNDS_FOR_AN_INTERVAL = 3


class SamplingPlan:
    """A round is one prompt from each category, so all of them see the machine's every mood."""

    def __init__(
        self,
        settings: BenchmarkConfig,
        prompt_counts: Mapping[str, int],
        clock: Callable[[], float] = time.perf_counter,
        budget_factor: float = 1.0,
        least_rounds: int = 1,
        grace_s: float = 0.0,
    ) -> None:
        """The first rounds, without which an interval is very wide, may take `grace_s` longer."""
        self._grace = grace_s
        self._counts, self._clock, self._least = prompt_counts, clock, least_rounds
        self._aim = settings.precision_pct
        self._budget = budget_factor * (settings.time_budget_s or math.inf)
        self._generations: list[Generation] = []
        self._durations: dict[str, float] = {}
        self._done = dict.fromkeys(prompt_counts, 0)
        self._started = clock()
        self._piloting = True
        self._wanted = {
            category: max(PILOT_ROUNDS, count)
            if self._aim
            else max(least_rounds, settings.num_inference_runs * count)
            for category, count in prompt_counts.items()
        }
        self.stopped_by: StopReason = "precision_pct" if self._aim else "num_inference_runs"

    def __iter__(self) -> Iterator[tuple[str, int]]:
        self._started = self._clock()
        while True:
            if not (due := self._due() or self._extend()):
                return
            for category in due:
                # The first round always runs: without it a category would have no figure.
                optional = self._done[category] >= self._least
                grace = self._grace * (self._done[category] < ROUNDS_FOR_AN_INTERVAL)
                if optional and self._budget_left() + grace < self._durations[category] / 2:
                    self.stopped_by = "time_budget_s"
                    return
                before = self._clock()
                yield category, self._done[category] % self._counts[category]
                self._durations[category] = self._clock() - before
                self._done[category] += 1

    def record(self, generation: Generation) -> None:
        if self._aim:
            self._generations.append(generation)

    def seconds_left(self) -> float | None:
        needed = math.inf
        if self._durations:
            usual = sum(self._durations.values()) / len(self._durations)
            needed = sum(
                (wanted - self._done[category]) * self._durations.get(category, usual)
                for category, wanted in self._wanted.items()
            )
        left = min(needed, self._budget_left())
        return max(left, 0) if math.isfinite(left) else None

    def _budget_left(self) -> float:
        return self._budget - (self._clock() - self._started)

    def _due(self) -> list[str]:
        return [category for category, done in self._done.items() if done < self._wanted[category]]

    def _extend(self) -> list[str]:
        if self._aim:
            growth = growth_needed(self._generations, self._aim, self._piloting)
            self._piloting = False
            self._wanted = {category: math.ceil(n * growth) for category, n in self._done.items()}
        return self._due()
