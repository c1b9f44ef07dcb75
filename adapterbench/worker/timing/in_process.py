"""Runs torch in this process. Each run is a greenlet, which can pause inside `generate()`."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from greenlet import getcurrent, greenlet

from adapterbench.stats.disturbance import is_disturbed
from adapterbench.stats.samples import Steps, Waits
from adapterbench.worker.timing.evidence import Evidence
from adapterbench.worker.timing.turns import StepCallbacks, Turns

Job = Callable[[StepCallbacks], Any]


@dataclass(frozen=True)
class InProcess:
    synchronize: Callable[[], None] = lambda: None
    clock: Callable[[], float] = time.perf_counter
    evidence: Evidence | None = None

    def watching_threads(self) -> "InProcess":
        """With evidence on the threads that there are now, since libraries start theirs late."""
        return replace(self, evidence=Evidence.of())

    def start(self, job: Job, before_turn: Callable[[], None] = lambda: None) -> Turns:
        """`before_turn` runs outside the clock."""
        return _GreenletTurns(job, self, before_turn)

    @contextmanager
    def timing(self, phase: str, seconds: dict[str, float]) -> Iterator[None]:
        """Notes what its body took, unless that fails."""
        self.synchronize()
        started = self.clock()
        yield
        self.synchronize()
        seconds[phase] = self.clock() - started


class _GreenletTurns(StepCallbacks):
    def __init__(self, job: Job, timer: InProcess, before_turn: Callable[[], None]) -> None:
        self.steps: dict[str, Steps] = {}
        self.waits: dict[str, Waits] = {}
        self.last_step: list[float] = []
        self.output: Any = None
        self.done = False
        self._job, self._greenlet, self._home = job, greenlet(self._work), getcurrent()
        self._clock, self._synchronize = timer.clock, timer.synchronize
        self._before_turn, self._evidence = before_turn, timer.evidence
        self._waited: list[float] = []
        self._slices_done = Counter[str]()
        self._slices: list[float] = []
        self._started = self._slices_left = 0.0

    def advance(self, slices: float) -> None:
        self._slices_left = slices
        self._before_turn()
        self._greenlet.switch()

    def close(self) -> None:
        self._before_turn()
        # Unwinds a model that was left in mid-step, so that its clean-up runs.
        self._greenlet.throw()

    def end_slice(self) -> None:
        self._stop_clock()
        self._go_on()

    def end_step(self, phase: str) -> None:
        self._stop_clock()
        self.last_step, self._slices = self._slices, []
        self.steps.setdefault(phase, []).append(self.last_step)
        if self._evidence:
            first, waits = self._slices_done[phase], self.waits.setdefault(phase, {})
            for place, waited in enumerate(self._waited):
                if is_disturbed(self.last_step[place], waited):
                    waits[first + place] = waited
            self._slices_done[phase] += len(self.last_step)
            self._waited.clear()
        self._go_on()

    def _stop_clock(self) -> None:
        self._synchronize()
        self._slices.append(round(self._clock() - self._started, 7))
        if self._evidence:
            self._waited.append(self._evidence.waited())

    def _start_clock(self) -> None:
        if self._evidence:
            self._evidence.mark()
        self._started = self._clock()

    def _go_on(self) -> None:
        self._slices_left -= 1
        if self._slices_left <= 0:
            self._home.switch()
        self._start_clock()

    def _work(self) -> None:
        self._synchronize()
        self._start_clock()
        self.output, self.done = self._job(self), True
