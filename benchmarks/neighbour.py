"""A process that keeps one core busy in bursts, for a bounded time."""

import argparse
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

CONDITIONS = ("calm", "neighbour")
PAUSE_S, BURST_S = (0.5, 3.0), (0.2, 1.5)


def add_condition(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--condition", choices=CONDITIONS, default="calm")


@contextmanager
def condition(name: str, at_most_s: float = 3600) -> Iterator[None]:
    if name == "calm":
        yield
        return
    process = subprocess.Popen([sys.executable, __file__, str(at_most_s)])
    try:
        yield
    finally:
        process.kill()
        process.wait()


def burst_for(seconds: float) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        time.sleep(random.uniform(*PAUSE_S))
        until = min(time.monotonic() + random.uniform(*BURST_S), end)
        while time.monotonic() < until:
            pass


if __name__ == "__main__":
    burst_for(float(sys.argv[1]))
