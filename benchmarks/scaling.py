"""Time, result size and peak memory at ten times the prompts, and at ten times the runs."""

import tempfile
from pathlib import Path

from benchmarks.common import print_table, watched_run
from benchmarks.small_model import LORA, write_experiment

MODEL = "HuggingFaceTB/SmolLM2-135M"


def measure_run(folder: Path) -> tuple[float, float, float]:
    """Seconds, KiB of result, and the most MiB that the parent and the worker held together."""
    seconds, peak = watched_run(folder, cwd=folder)
    [result] = (folder / "temporary_results").glob("*.json")
    return seconds, result.stat().st_size / 1024, peak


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
