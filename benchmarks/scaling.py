"""Time, result size and peak memory at ten times the prompts, and at ten times the runs."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.common import ROOT, print_table
from benchmarks.small_model import LORA, write_experiment

MODEL = "HuggingFaceTB/SmolLM2-135M"


def measure_run(folder: Path) -> tuple[float, float, float]:
    """Seconds, KiB of result, and the most MiB that the parent and the worker held together."""
    started, peak = time.monotonic(), 0
    command = [sys.executable, str(ROOT / "run.py"), str(folder)]
    with psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as run:
        while run.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(p.memory_info().rss for p in [run, *run.children()]))
            time.sleep(0.1)
    [result] = (folder / "temporary_results").glob("*.json")
    return time.monotonic() - started, result.stat().st_size / 1024, peak / 2**20


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for prompts, runs in ((2, 1), (20, 1), (2, 10)):
            folder = write_experiment(
                Path(scratch, f"{prompts}x{runs}"),
                MODEL,
                LORA,
                {"short": [f"Write a short note about the number {n}." for n in range(prompts)]},
                num_inference_runs=runs,
                max_new_tokens=8,
                time_budget_s=None,
            )
            rows.append([prompts, runs, *(f"{figure:.0f}" for figure in measure_run(folder))])
    print_table(["Prompts", "Runs", "Wall, s", "Result, KiB", "Peak RAM, MiB"], rows)


if __name__ == "__main__":
    main()
