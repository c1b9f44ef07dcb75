"""A process that keeps one core busy, in bursts or steadily, for a bounded time."""

import argparse
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

RHYTHMS = {
    "flickers": ((0.02, 0.15), (0.005, 0.04)),
    "bursts": ((0.1, 1.0), (0.05, 0.6)),
    "spells": ((0.5, 3.0), (0.2, 1.5)),
    "steady": ((0.0, 0.0), (1.0, 1.0)),
}
"""The range of a pause and of a burst, in seconds."""
CONDITIONS = ("calm", "bursts")


def add_condition(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--condition", choices=["calm", *RHYTHMS], default="calm")


@contextmanager
def condition(name: str, at_most_s: float = 3600) -> Iterator[None]:
    if name == "calm":
        yield
        return
    process = subprocess.Popen([sys.executable, __file__, name, str(at_most_s)])
    try:
        yield
    finally:
        process.kill()
        process.wait()


def burst_for(name: str, seconds: float) -> None:
    pause, burst = RHYTHMS[name]
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        time.sleep(random.uniform(*pause))
        until = min(time.monotonic() + random.uniform(*burst), end)
        while time.monotonic() < until:
            pass


if __name__ == "__main__":
    burst_for(sys.argv[1], float(sys.argv[2]))
