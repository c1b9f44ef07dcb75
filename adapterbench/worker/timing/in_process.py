"""Runs torch in this process. Each run is a greenlet, which can pause inside `generate()`."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from greenlet import getcurrent, greenlet

from adapterbench.stats.disturbance import is_disturbed
from adapterbench.stats.samples import Steps, Waits
from adapterbench.worker.devices import Device
from adapterbench.worker.timing.evidence import Evidence
from adapterbench.worker.timing.stopwatches import CardStopwatch, Lap, Stopwatch
from adapterbench.worker.timing.turns import StepCallbacks, Turns

Job = Callable[[StepCallbacks], Any]


@dataclass(frozen=True)
class InProcess:
    """Times jobs that run in this process."""

    device: Device = field(default_factory=Device)
    clock: Callable[[], float] = time.perf_counter
    evidence: Evidence | None = None

    def watching_threads(self) -> "InProcess":
        """Returns a copy that watches the threads that exist now. Libraries start theirs late."""
        return replace(self, evidence=Evidence.of())

    def start(self, job: Job, before_turn: Callable[[], None] = lambda: None) -> Turns:
        """Returns the job as `Turns`, not yet begun. `before_turn` runs outside the clock."""
        return _GreenletTurns(job, self, before_turn)

    def stopwatch(self) -> Stopwatch:
        if self.device.kind == "cpu":
            return Stopwatch(self.clock, self.evidence)
        return CardStopwatch(self.clock, self.evidence, self.device)

    @contextmanager
    def timing(self, phase: str, seconds: dict[str, float]) -> Iterator[None]:
        """Stores the time that its body took in `seconds[phase]`, unless the body fails."""
        self.device.synchronize()
        started = self.clock()
        yield
        self.device.synchronize()
        seconds[phase] = self.clock() - started


class _GreenletTurns(StepCallbacks):
    def __init__(self, job: Job, timer: InProcess, before_turn: Callable[[], None]) -> None:
        self.steps: dict[str, Steps] = {}
        self.waits: dict[str, Waits] = {}
        self.last_step: list[float] = []
        self.output: Any = None
        self.done = False
        self._job = job
        self._greenlet = greenlet(self._work)
        self._home = getcurrent()
        self._timer = timer
        self._stopwatch = timer.stopwatch()
        self._before_turn = before_turn
        self._laps: list[Lap] = []
        self._slices_done = Counter[str]()
        self._slices_left = 0.0

    def advance(self, slices: float) -> None:
        self._slices_left = slices
        self._before_turn()
        self._greenlet.switch()

    def close(self) -> None:
        self._before_turn()
        # Unwinds a model that was left in mid-step, so that its clean-up runs.
        self._greenlet.throw()

    def end_slice(self) -> None:
        self._laps.append(self._stopwatch.stop())
        self._go_on()

    def end_step(self, phase: str) -> None:
        self._laps.append(self._stopwatch.stop())
        laps = self._laps
        self._laps = []
        self.last_step = [round(lap.seconds, 7) for lap in laps]
        self.steps.setdefault(phase, []).append(self.last_step)
        if self._timer.evidence:
            waits = self.waits.setdefault(phase, {})
            for place, lap in enumerate(laps, start=self._slices_done[phase]):
                if is_disturbed(lap.seconds, lap.delay):
                    waits[place] = round(lap.delay, 6)
            self._slices_done[phase] += len(laps)
        self._go_on()

    def _go_on(self) -> None:
        """Starts the next slice. If the turn is over, it first waits for the arm's next turn."""
        self._slices_left -= 1
        if self._slices_left <= 0:
            self._home.switch()
        self._stopwatch.start()

    def _work(self) -> None:
        self._timer.device.synchronize()
        self._stopwatch.start()
        self.output = self._job(self)
        self.done = True
