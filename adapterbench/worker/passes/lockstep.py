"""Runs several arms on one input, taking turns, and times each turn. Knows nothing of models."""

import random
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from greenlet import getcurrent, greenlet

from adapterbench.stats.samples import Steps
from adapterbench.worker.workloads.interface import StepCallbacks

Job = Callable[[StepCallbacks], Any]
Times = dict[str, dict[str, Steps]]

# An arm starts its turn on caches that the others have used, which costs about 0.1 ms. On a step
# of a few milliseconds, that would make every overhead look smaller.
SHORTEST_TURN_S = 0.02


@dataclass(frozen=True)
class Scheduler:
    pairing: str
    rng: random.Random
    synchronize: Callable[[], None] = lambda: None
    clock: Callable[[], float] = time.perf_counter
    shortest_turn: float = 0.0

    def run(self, jobs: Mapping[str, Job]) -> tuple[Times, dict[str, Any]]:
        """Returns the times by phase and arm, and what each job returned."""
        lanes = {name: _Lane(job, self) for name, job in jobs.items()}
        waiting = list(lanes.values())
        self.synchronize()
        stride = 1
        try:
            while waiting:
                # A fresh order each round, so that no arm gains from its place or its neighbour.
                self.rng.shuffle(waiting)
                for lane in waiting:
                    lane.take_turn(stride)
                stride = self._stride(waiting)
                waiting = [lane for lane in waiting if not lane.thread.dead]
        finally:
            for lane in waiting:
                # Unwinds an arm that was left in mid-step, so that its clean-up runs.
                lane.thread.throw()
        return _by_phase(lanes), {name: lane.output for name, lane in lanes.items()}

    def _stride(self, lanes: list["_Lane"]) -> int:
        """How many steps every arm takes in its next turn. Sliced steps are long enough."""
        if any(len(lane.last_step) != 1 for lane in lanes):
            return 1
        quickest = min(lane.last_step[0] for lane in lanes)
        return max(1, round(self.shortest_turn / max(quickest, 1e-6)))


class _Lane(StepCallbacks):
    """One arm's job in a greenlet, which hands control back at every mark."""

    def __init__(self, job: Job, scheduler: Scheduler) -> None:
        self.thread = greenlet(self._work)
        self.steps: dict[str, Steps] = {}
        self.last_step: list[float] = []
        self.output: Any = None
        self._job, self._home = job, getcurrent()
        self._clock, self._synchronize = scheduler.clock, scheduler.synchronize
        self._hands_over = scheduler.pairing == "step"
        self._slices: list[float] = []
        self._started = 0.0
        self._marks_left = 0

    def take_turn(self, marks: int) -> None:
        self._marks_left = marks
        self.thread.switch()

    def settle(self) -> None:
        self._synchronize()

    def end_slice(self) -> None:
        self._stop_clock()
        self._go_on()

    def end_step(self, phase: str) -> None:
        self._stop_clock()
        self.last_step, self._slices = self._slices, []
        self.steps.setdefault(phase, []).append(self.last_step)
        self._go_on()

    def _stop_clock(self) -> None:
        self._synchronize()
        self._slices.append(round(self._clock() - self._started, 7))

    def _go_on(self) -> None:
        self._marks_left -= 1
        if self._hands_over and self._marks_left <= 0:
            self._home.switch()
        self._started = self._clock()

    def _work(self) -> None:
        self._started = self._clock()
        self.output = self._job(self)


def _by_phase(lanes: dict[str, _Lane]) -> Times:
    shapes = {
        name: {phase: [len(step) for step in steps] for phase, steps in lane.steps.items()}
        for name, lane in lanes.items()
    }
    first, expected = next(iter(shapes.items()))
    for name, shape in shapes.items():
        if shape != expected:
            raise RuntimeError(f"{name} and {first} did unequal work, so they cannot be compared")
    return {phase: {name: lane.steps[phase] for name, lane in lanes.items()} for phase in expected}
