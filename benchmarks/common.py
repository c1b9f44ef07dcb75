"""What the benchmarks share."""

import json
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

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
    for row in (headings, ["---"] * len(headings), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
