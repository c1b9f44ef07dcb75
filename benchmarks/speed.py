"""Checks how long a run, `diff` and `report` take, and what a suite's groups change."""

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

from benchmarks.harness import (
    DEFAULT_EXPERIMENT,
    ROOT,
    Table,
    command_line,
    count_holding,
    judged,
    main,
    mean_and_sd,
    median_half_width,
    overhead_text,
    product,
    repeats,
    scratch_suite,
    write_copies,
)

LAST_RELEASE = "b73c325"
GROUP = (
    "lora/llama-r8",
    "ia3/llama-default",
    "dora/llama-r8",
    "prefix_tuning/llama-default",
    "vera/llama-r256",
)


class DefaultRun(NamedTuple):
    seconds: float
    first_figure_s: float
    """When a figure with its interval was first on the screen."""
    overhead: float
    interval: Sequence[float]


def run(runs: int = 10, against: str = LAST_RELEASE) -> None:
    """Alternates default runs of HEAD and of another git ref."""
    with scratch_suite() as top:
        checkouts = [_export(against, top / "old"), _export("HEAD", top / "new")]
        done: dict[str, list[DefaultRun]] = {"old": [], "new": []}
        for _ in repeats(runs):
            for checkout in checkouts:
                done[checkout.name].append(_default_run(checkout))
                print(checkout.name, done[checkout.name][-1], file=sys.stderr, flush=True)
    headings = ["Code", "Wall, s", "First figure, s", "Half-width", "Mean (SD)", "Hold the mean"]
    aim = (
        "0.7 of the old time, a first figure within 0.4 of it, 1.05 of its half-width, a mean "
        "within 0.7 of its mean, and 9 intervals in 10 that hold the mean"
    )
    table = Table(*headings, aim=aim)
    wall, first, half_width, mean = {}, {}, {}, {}
    for code, found in done.items():
        values = [each.overhead for each in found]
        intervals = [each.interval for each in found]
        wall[code] = median(each.seconds for each in found)
        first[code] = median(each.first_figure_s for each in found)
        half_width[code] = median_half_width(intervals)
        mean[code] = fmean(values)
        held = count_holding(mean[code], intervals)
        cells = [f"{figure[code]:.2f}" for figure in (wall, first, half_width)]
        table.add(code, *cells, mean_and_sd(values), judged(held, met=held >= 0.9 * runs))
    shift = mean["new"] - mean["old"]
    table.add(
        "new against old",
        _ratio_text(wall, at_most=0.7),
        _ratio_text({"old": wall["old"], "new": first["new"]}, at_most=0.4),
        _ratio_text(half_width, at_most=1.05),
        judged(f"{shift:+.2f}", met=abs(shift) <= 0.7),
        "",
    )


def _default_run(checkout: Path) -> DefaultRun:
    """Runs the default experiment, and watches its progress lines for the first figure."""
    command = command_line(DEFAULT_EXPERIMENT.relative_to(ROOT), "--json", checkout=checkout)
    started = time.monotonic()
    moments: list[float] = []
    with (checkout / "result.json").open("w+") as printed:
        with subprocess.Popen(command, cwd=checkout, stdout=printed, stderr=subprocess.PIPE) as ran:
            assert ran.stderr
            moments += (time.monotonic() - started for line in ran.stderr if b"So far" in line)
        seconds = time.monotonic() - started
        printed.seek(0)
        found = _adapter(json.load(printed)["results"][0])
    first_figure_s = min(moments, default=seconds)
    return DefaultRun(seconds, first_figure_s, found["overhead_pct"], found["overhead_ci_pct"])


def alone(experiments: Sequence[str] = GROUP) -> None:
    """Times experiments in one group and then each alone, at HEAD."""
    with scratch_suite() as top:
        checkout = _export("HEAD", top / "new")
        folders = [checkout / "experiments" / name for name in experiments]
        results = product(*folders, "--force", checkout=checkout).results
        grouped = {result["run_info"]["experiment_name"]: _adapter(result) for result in results}
        table = Table("Experiment", "In a group", "Alone", aim="intervals that overlap")
        for name, folder in zip(experiments, folders, strict=True):
            together = grouped[name.replace("/", "--")]
            apart = _adapter(product(folder, checkout=checkout).result)
            lows, highs = zip(together["overhead_ci_pct"], apart["overhead_ci_pct"], strict=True)
            overlap = max(lows) <= min(highs)
            table.add(name, overhead_text(together), judged(overhead_text(apart), met=overlap))


def views(counts: Sequence[int] = (100, 300, 1000)) -> None:
    """Times `diff` and `report` on so many renamed copies of the files in results/."""
    stored = [json.loads(file.read_text()) for file in sorted(ROOT.glob("results/*.json"))]
    originals = [each for each in stored if each["run_info"].get("command", "run") == "run"]
    table = Table("Results", "diff, s", "report, s", "Page, KiB")
    for count in counts:
        with scratch_suite() as top:
            old = write_copies(top / "old", originals, count, day=1)
            new = write_copies(top / "new", originals, count, day=2)
            page = top / "report.html"
            diff = product("diff", old, new)
            report = product("report", new, "--output", page)
            assert len(diff.json["experiments"]) == report.json["results"] == count
            page_kib = page.stat().st_size // 1024
            table.add(count, f"{diff.seconds:.1f}", f"{report.seconds:.1f}", page_kib)


def _export(ref: str, folder: Path) -> Path:
    """Unpacks a git ref, so that its runs save their results there and not in this checkout."""
    archive = folder.with_suffix(".tar")
    subprocess.run(["git", "archive", "--output", archive, ref], cwd=ROOT, check=True)
    shutil.unpack_archive(archive, folder)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder / "adapterbench"], check=True)
    return folder


def _adapter(result: Any) -> Any:
    return result["headline"]["adapter"]


def _ratio_text(by_code: dict[str, float], at_most: float) -> str:
    ratio = by_code["new"] / by_code["old"]
    return judged(f"{ratio:.2f} times", met=ratio <= at_most)


if __name__ == "__main__":
    main(run, alone, views)
