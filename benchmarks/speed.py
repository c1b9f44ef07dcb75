"""Wall time and precision against another checkout, such as the last release."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any

from adapterbench.stats.change import Change
from adapterbench.views.text import change_text
from benchmarks.common import (
    DEFAULT_EXPERIMENT,
    ROOT,
    fresh_process,
    print_table,
    shipped_text_generation,
)

RELEASED = "593a0dc"
SAMPLE = [
    *("lora/llama-r8", "ia3/llama-default", "dora/llama-r8"),
    *("prefix_tuning/llama-default", "vera/llama-r256"),
]
Run = tuple[dict[str, Any], float]


def run_in(checkout: Path, experiment: str) -> Run:
    """The adapter's overhead, and the wall time."""
    printed, seconds = fresh_process(
        checkout / "run.py", checkout / "experiments" / experiment, "--json"
    )
    return printed["results"][0]["headline"]["adapter"], seconds


def half_width(figure: dict[str, Any]) -> float:
    low, high = figure["overhead_ci_pct"]
    return float(high - low) / 2


def default_run(old: Path, new: Path, count: int) -> None:
    name = DEFAULT_EXPERIMENT.relative_to(ROOT / "experiments").as_posix()
    runs: dict[Path, list[Run]] = {old: [], new: []}
    for _ in range(count):
        for checkout, done in runs.items():
            done.append(run_in(checkout, name))
            print(checkout.name, _text(done[-1][0]), f"{done[-1][1]:.0f} s", flush=True)
    rows = []
    for checkout, done in runs.items():
        values = [figure["overhead_pct"] for figure, _ in done]
        widths, walls = [half_width(figure) for figure, _ in done], [wall for _, wall in done]
        figures = (median(walls), median(widths), fmean(values), stdev(values))
        intervals = (figure["overhead_ci_pct"] for figure, _ in done)
        held = sum(low <= fmean(values) <= high for low, high in intervals)
        rows.append([checkout.name, *(f"{figure:.2f}" for figure in figures), str(held)])
    print_table(["Code", "Median wall, s", "Median half-width", "Mean, %", "SD", "Hold it"], rows)


def suite_sample(old: Path, new: Path, count: int) -> None:
    """Evenly spaced among the text-generation experiments that may share a group."""
    folders = shipped_text_generation()
    plain = [f.relative_to(ROOT) for f in folders if not (f / "benchmark_params.json").exists()]
    rows = []
    sample = [plain[n * len(plain) // count] for n in range(count)]
    for checkout in (old, new):
        paths = (checkout / folder for folder in sample)
        printed, seconds = fresh_process(checkout / "run.py", *paths, "--force", "--json")
        figures = [result["headline"]["adapter"] for result in printed["results"]]
        print(checkout.name, *map(_text, figures), sep="; ", flush=True)
        width = median(map(half_width, figures))
        rows.append([checkout.name, len(figures), f"{seconds / 60:.1f}", f"{width:.2f}"])
    print_table(["Code", "Experiments", "Minutes", "Median half-width"], rows)


def together_and_alone(checkout: Path) -> None:
    folders = [checkout / "experiments" / name for name in SAMPLE]
    printed, _ = fresh_process(checkout / "run.py", *folders, "--force", "--json")
    suite = {
        result["run_info"]["experiment_name"]: result["headline"]["adapter"]
        for result in printed["results"]
    }
    rows = (
        [name, _text(suite[name.replace("/", "--")]), _text(run_in(checkout, name)[0])]
        for name in SAMPLE
    )
    print_table(["Experiment", "In a suite", "Alone"], rows)


def _text(figure: dict[str, Any]) -> str:
    return change_text(Change(figure["overhead_pct"], figure["overhead_ci_pct"]))


def export(ref: str, folder: Path) -> Path:
    archive = folder.with_suffix(".tar")
    subprocess.run(["git", "archive", "--output", archive, ref], cwd=ROOT, check=True)
    shutil.unpack_archive(archive, folder)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder / "adapterbench"], check=True)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["run", "suite", "alone"])
    parser.add_argument("--sample", type=int, default=10, help="Experiments. Ten make two groups.")
    parser.add_argument("--against", default=RELEASED, help="A git ref. The other side is HEAD.")
    parser.add_argument("--runs", type=int, default=10)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as top:
        old, new = export(options.against, Path(top, "old")), export("HEAD", Path(top, "new"))
        if options.check == "run":
            default_run(old, new, options.runs)
        elif options.check == "alone":
            together_and_alone(new)
        else:
            suite_sample(old, new, options.sample)


if __name__ == "__main__":
    main()
