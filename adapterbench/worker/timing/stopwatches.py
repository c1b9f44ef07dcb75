"""Times one slice of work, and says by how much other work on the machine delayed it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from adapterbench.worker.devices import Device
from adapterbench.worker.timing.evidence import Evidence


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
