"""Runs and times torch in this process. Each run is a greenlet, which can pause in `generate()`."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from greenlet import getcurrent, greenlet

from adapterbench.stats.disturbance import is_disturbed
from adapterbench.stats.samples import Steps, Waits
from adapterbench.worker.devices import Device
from adapterbench.worker.timing.evidence import Evidence
from adapterbench.worker.timing.turns import StepCallbacks, Turns

Job = Callable[[StepCallbacks], Any]


class Lap(NamedTuple):
    seconds: float
    delay: float
    """The seconds of it that other work caused. It is zero where there is no evidence."""


class Stopwatch:
    """A stopwatch for the CPU, where every wait for a core delays the work."""

    def __init__(self, clock: Callable[[], float], evidence: Evidence | None) -> None:
        self._clock = clock
        self._evidence = evidence
        self._started = 0.0

    def start(self) -> None:
        if self._evidence:
            self._evidence.mark()
        self._started = self._clock()

    def stop(self) -> Lap:
        seconds = self._clock() - self._started
        return Lap(seconds, delay=self._waited())

    def _waited(self) -> float:
        return self._evidence.waited() if self._evidence else 0.0


class CardStopwatch(Stopwatch):
    """A stopwatch for an accelerator, which works through a queue that the host fills.

    While the card has work queued, the host may wait for a core at no cost. So the time is read
    from the card, and a wait counts only as far as it exceeds the card's backlog: the work that
    was still queued when the host had finished.
    """

    def __init__(
        self, clock: Callable[[], float], evidence: Evidence | None, device: Device
    ) -> None:
        super().__init__(clock, evidence)
        self._device = device
        self._start_stamp: Any = None

    def start(self) -> None:
        super().start()
        self._start_stamp = self._device.stamp(self._clock)

    def stop(self) -> Lap:
        queueing = self._clock() - self._started
        end_stamp = self._device.stamp(self._clock)
        waited = self._waited()
        self._device.synchronize()
        seconds = self._device.between(self._start_stamp, end_stamp)
        backlog = max(seconds - queueing, 0)
        return Lap(seconds, delay=max(waited - backlog, 0))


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
    """The `Turns` of a job, and also its callbacks, in which it pauses when its turn is over."""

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
