"""The time left in a pass that has no budget."""

import time
from collections.abc import Callable, Iterator

from adapterbench.schema.messages import Progress, Report

Tick = Callable[[], None]


def countdown(runs: int) -> Iterator[float | None]:
    """Before each run, from the mean of those so far."""
    started = time.monotonic()
    for done in range(runs):
        yield (time.monotonic() - started) / done * (runs - done) if done else None


def ticking(stage: str, seconds_left: float | None, report: Report) -> Tick:
    """For use within one run. Once that has outlasted the estimate, there is none."""
    due = time.monotonic() + (seconds_left or 0)

    def tick() -> None:
        left = due - time.monotonic()
        report(Progress(stage, left if left > 0 else None))

    return tick
