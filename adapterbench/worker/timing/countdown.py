"""The time left in a pass that has no budget."""

import time
from collections.abc import Iterator


def countdown(runs: int) -> Iterator[float | None]:
    """Yields the seconds left before each run, from the mean so far. The first value is None."""
    started = time.monotonic()
    for done in range(runs):
        if done == 0:
            yield None
        else:
            seconds_per_run = (time.monotonic() - started) / done
            yield seconds_per_run * (runs - done)
