"""Checks how long a run, a suite, `diff` and `report` take, and what a suite's groups change."""

import json
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Any

from benchmarks.harness import (
    DEFAULT_EXPERIMENT,
    ROOT,
    Finished,
    Table,
    count_holding,
    judged,
    main,
    mean_and_sd,
    median_half_width,
    overhead_text,
    product,
    repeats,
    scratch_suite,
    shipped_text_generation,
    write_copies,
)

LAST_RELEASE = "593a0dc"
GROUP = (
    "lora/llama-r8",
    "ia3/llama-default",
    "dora/llama-r8",
    "prefix_tuning/llama-default",
    "vera/llama-r256",
)


def run(runs: int = 10, against: str = LAST_RELEASE) -> None:
    """Alternates default runs of HEAD and of another git ref."""
    folder = DEFAULT_EXPERIMENT.relative_to(ROOT)
    with scratch_suite() as top:
        checkouts = [_export(against, top / "old"), _export("HEAD", top / "new")]
        done: dict[str, list[Finished]] = {"old": [], "new": []}
        for _ in repeats(runs):
            for checkout in checkouts:
                one = product(checkout / folder, checkout=checkout)
                done[checkout.name].append(one)
                text = overhead_text(_adapter(one.result))
                print(checkout.name, text, f"{one.seconds:.0f} s", flush=True)

    aim = "0.6 of the old time, 0.8 of its half-width, a mean within 0.7, and 90% hold the mean"
    table = Table("Code", "Median wall, s", "Median half-width", "Mean (SD)", "Hold it", aim=aim)
    wall, half_width, mean = {}, {}, {}
    for code, finished in done.items():
        values = [_adapter(one.result)["overhead_pct"] for one in finished]
        intervals = [_adapter(one.result)["overhead_ci_pct"] for one in finished]
        wall[code] = median(one.seconds for one in finished)
        half_width[code] = median_half_width(intervals)
        mean[code] = fmean(values)
        held = count_holding(mean[code], intervals)
        table.add(
            code,
            f"{wall[code]:.2f}",
            f"{half_width[code]:.2f}",
            mean_and_sd(values),
            judged(held, met=held >= 0.9 * runs),
        )
    shift = mean["new"] - mean["old"]
    table.add(
        "new against old",
        _ratio_text(wall, at_most=0.6),
        _ratio_text(half_width, at_most=0.8),
        judged(f"{shift:+.2f}", met=abs(shift) <= 0.7),
        "",
    )


def suite(sample: int = 10, against: str = LAST_RELEASE) -> None:
    """Runs a sample of the shipped experiments as one suite, at HEAD and at another git ref.

    The sample is evenly spaced among those that may share a group. Ten make two groups.
    """
    shipped = shipped_text_generation()
    plain = [f.relative_to(ROOT) for f in shipped if not (f / "benchmark_params.json").exists()]
    chosen = [plain[number * len(plain) // sample] for number in range(sample)]
    minutes, half_width = {}, {}
    with scratch_suite() as top:
        for checkout in (_export(against, top / "old"), _export("HEAD", top / "new")):
            done = product(*(checkout / folder for folder in chosen), "--force", checkout=checkout)
            figures = [_adapter(result) for result in done.results]
            print(checkout.name, *map(overhead_text, figures), sep="; ", flush=True)
            minutes[checkout.name] = done.seconds / 60
            half_width[checkout.name] = median_half_width(f["overhead_ci_pct"] for f in figures)
    table = Table("Code", "Minutes", "Median half-width", aim="0.6 of the old time, and no wider")
    for code in minutes:
        table.add(code, f"{minutes[code]:.1f}", f"{half_width[code]:.2f}")
    table.add(
        "new against old", _ratio_text(minutes, at_most=0.6), _ratio_text(half_width, at_most=1)
    )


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
    main(run, suite, alone, views)
