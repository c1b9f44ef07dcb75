"""Wall time and precision against another checkout, such as the last release."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any

import adapterbench
from adapterbench.views.text import with_interval
from benchmarks.common import DEFAULT_EXPERIMENT, ROOT, fresh_process, print_table

RELEASED = "4c51cad"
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
        rows.append([checkout.name, *(f"{figure:.2f}" for figure in figures)])
    print_table(["Code", "Median wall, s", "Median half-width", "Mean, %", "SD"], rows)


def stored_suites(old: Path, new: Path) -> None:
    """The figures are those in each checkout's results/."""
    rows = []
    for checkout in (old, new):
        results = [adapterbench.load(file) for file in checkout.glob("results/*--llama-*.json")]
        runs = [result for result in results if result.run_info.command == "run"]
        # Each member of a group records the duration of the whole group.
        seconds = sum(
            (run.run_info.duration or 0) / (1 + len(sampling.shared_with))
            for run in runs
            if (sampling := run.generation_info.sampling)
        )
        width = median(half_width(dict(run.headline["adapter"])) for run in runs)
        rows.append([checkout.name, len(runs), f"{seconds / 60:.1f}", f"{width:.2f}"])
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
    return with_interval(figure["overhead_pct"], figure["overhead_ci_pct"])


def export(ref: str, folder: Path) -> Path:
    archive = folder.with_suffix(".tar")
    subprocess.run(["git", "archive", "--output", archive, ref], cwd=ROOT, check=True)
    shutil.unpack_archive(archive, folder)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder / "adapterbench"], check=True)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["run", "suite"])
    parser.add_argument("--against", default=RELEASED, help="A git ref. The other side is HEAD.")
    parser.add_argument("--runs", type=int, default=10)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as top:
        old, new = export(options.against, Path(top, "old")), export("HEAD", Path(top, "new"))
        if options.check == "run":
            default_run(old, new, options.runs)
        else:
            stored_suites(old, new)
            together_and_alone(new)


if __name__ == "__main__":
    main()
