"""The time left in a pass that has no budget."""

import time
from collections.abc import Callable, Iterator

from adapterbench.schema.events import Progress, Report

Tick = Callable[[], None]


def countdown(runs: int) -> Iterator[float | None]:
    """Yields the seconds left before each run, from the mean so far. The first value is None."""
    started = time.monotonic()
    for done in range(runs):
        if done == 0:
            yield None
        else:
            seconds_per_run = (time.monotonic() - started) / done
            yield seconds_per_run * (runs - done)


def ticking(stage: str, seconds_left: float | None, report: Report) -> Tick:
    """Returns a function that reports the time left from within one run.

    Once the run has outlasted the estimate, progress is reported without one.
    """
    due = time.monotonic() + (seconds_left or 0)

    def tick() -> None:
        left = due - time.monotonic()
        report(Progress(stage, left if left > 0 else None))

    return tick
