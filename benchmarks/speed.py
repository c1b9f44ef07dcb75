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
    *("prefix_tuning/llama-default", "vera/llama-r256", "loha/llama-r8"),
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


def against_the_suite(old: Path, new: Path) -> None:
    """The suite's figures are those in results/."""
    print_table(["Experiment", "In the suite", "Alone", "Released", "Its wall, s"], [])
    for name in SAMPLE:
        stored = adapterbench.load(ROOT / "results" / f"{name.replace('/', '--')}.json")
        alone, (released, seconds) = run_in(new, name)[0], run_in(old, name)
        cells = map(_text, (dict(stored.headline["adapter"]), alone, released))
        print(f"| {name} | {' | '.join(cells)} | {seconds:.0f} |", flush=True)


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
            against_the_suite(old, new)


if __name__ == "__main__":
    main()
