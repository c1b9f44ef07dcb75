"""What the benchmarks share."""

import json
import re
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).parents[1]
OUTPUT = ROOT / "benchmarks" / "output"
DEFAULT_EXPERIMENT = ROOT / "experiments" / "lora" / "llama-r8"


def fresh_process(*arguments: object) -> tuple[Any, float]:
    """Runs Python, and returns the JSON that it printed and the wall time."""
    started = time.monotonic()
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if not done.stdout:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout), time.monotonic() - started


def plain_generate(model: Any, request: Any) -> float:
    """Seconds for one `generate`, with nothing of the harness in it."""
    call = request.payload
    started = time.perf_counter()
    model.generate(**call.inputs, **call.params)
    return time.perf_counter() - started


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in chain([headings, ["---"] * len(headings)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def shipped_text_generation() -> list[Path]:
    """The experiments on the default model and engine."""
    return sorted(ROOT.glob("experiments/*/llama-*"))


def watched_run(*arguments: object, cwd: Path = ROOT) -> tuple[float, float]:
    """Seconds of `run.py`, and the most MiB that it, its worker and any server held together."""
    started, peak = time.monotonic(), 0
    command = [sys.executable, str(ROOT / "run.py"), *map(str, arguments)]
    with psutil.Popen(command, cwd=cwd, stdout=subprocess.DEVNULL) as run:
        while run.poll() is None:
            with suppress(psutil.Error, OSError):
                servers = (p for p in run.children(recursive=True) if p.name() == "llama-server")
                peak = max(peak, sum(map(_peak_kib, [run, *run.children(), *servers])))
            time.sleep(0.5)  # A look takes milliseconds, and disturbs the run's timing.
    if run.returncode:
        raise SystemExit(run.returncode)
    return time.monotonic() - started, peak / 1024


def _peak_kib(process: psutil.Process) -> int:
    """The kernel's mark, so that a peak between two looks counts."""
    return sum(
        map(int, re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()))
    )
