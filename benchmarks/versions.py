"""`versions` and `bisect` on copies of PEFT with planted changes, and on copies with none."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from statistics import harmonic_mean
from typing import Any

from adapterbench.stats.change import Change
from adapterbench.views.text import change_text
from benchmarks.common import DEFAULT_EXPERIMENT, ROOT, print_table
from benchmarks.planted_peft import LORA_LAYER, commit_each, copy_peft, scaling_the_update, spinning
from benchmarks.small_model import DORA, LORA, PREFIX, save_small_model, write_experiment

Rows = Iterator[list[object]]
SMALL_SUITE = {"lora": LORA, "dora": DORA, "prefix": PREFIX}
COMMITS = 30


def command(*arguments: object, cwd: Path = ROOT, seed: int = 42) -> Any:
    """The override also keeps the result out of the tracked folder."""
    call = [
        sys.executable,
        str(ROOT / "run.py"),
        *map(str, arguments),
        f"--set=seed={seed}",
        "--json",
    ]
    done = subprocess.run(call, cwd=cwd, capture_output=True, text=True, check=False)
    if done.returncode > 1:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout)


def change_of(found: Any) -> str:
    return change_text(Change(found["change_pct"], found["change_ci_pct"]))


def same(scratch: Path, runs: int) -> Rows:
    model, peft = save_small_model(scratch / "model"), copy_peft(scratch / "peft")
    for name, adapter in SMALL_SUITE.items():
        write_experiment(scratch / "experiments" / name, model, adapter, time_budget_s=4)
    for _ in range(runs):
        found = command("versions", "experiments", "--old", peft, cwd=scratch)
        changes = found["experiments"]
        timed = sum(change["timed_s"] for change in changes)
        yield [", ".join(map(change_of, changes)), round(timed), found["regressions"]]


@cache
def default_times() -> tuple[float, int]:
    """Seconds of the default LoRA's mean generation, and its calls of a LoRA layer."""
    found = command(DEFAULT_EXPERIMENT, "--set=time_budget_s=15", '--set=arms=["adapter"]')
    info, meta = (found["results"][0][key] for key in ("generation_info", "meta_info"))
    # A change is the mean over the categories, so it goes by the harmonic mean of their times.
    times = [figures["total_time"] for figures in info["arms"]["adapter"]["by_category"].values()]
    return harmonic_mean(times), len(meta["adapted_modules"]) * info["overall"]["generated_tokens"]


def costing(percent: float) -> dict[str, str]:
    seconds, calls = default_times()
    return {LORA_LAYER: spinning(percent / 100 * seconds / calls)}


def slower(scratch: Path, runs: int) -> Rows:
    peft = copy_peft(scratch / "peft", costing(2))
    for _ in range(runs):
        found = command("versions", DEFAULT_EXPERIMENT, *between(peft), "--set=time_budget_s=85")
        [change] = found["experiments"]
        yield [change_of(change), round(change["timed_s"]), "; ".join(change["reasons"])]


def scaled(scratch: Path, runs: int) -> Rows:
    peft = copy_peft(scratch / "peft", {LORA_LAYER: scaling_the_update(1.02)})
    brief = ["--set=max_new_tokens=2", "--set=time_budget_s=0.1", "--set=prompt_tokens=16"]
    for seed in range(runs):
        found = command("versions", DEFAULT_EXPERIMENT, *between(peft), *brief, seed=seed)
        [change] = found["experiments"]
        yield [f"seed {seed}", round(change["timed_s"]), "; ".join(change["reasons"])]


def bisection(scratch: Path, runs: int) -> Rows:
    for run, place in enumerate(random.Random(0).sample(range(1, COMMITS + 1), runs)):
        repo, numbers = copy_peft(scratch / str(run)), range(1, COMMITS + 1)
        commits = commit_each(repo, [costing(5) if n == place else {} for n in numbers])
        ends = ["--good", commits[0], "--bad", commits[-1]]
        found = command("bisect", DEFAULT_EXPERIMENT, "--repo", repo, *ends)
        named = commits.index(found["commit"]) if found["commit"] else found["reason"]
        timed = sum(step["timed_s"] for step in found["steps"])
        yield [change_of(found), round(timed), f"planted in {place}, found {named}"]


def between(changed: Path) -> list[object]:
    return ["--old", copy_peft(Path(tempfile.mkdtemp(dir=changed.parent))), "--new", changed]


CHECKS = {
    "same": (same, 10),
    "slower": (slower, 5),
    "scaled": (scaled, 3),
    "bisect": (bisection, 3),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=CHECKS)
    parser.add_argument("--runs", type=int)
    options = parser.parse_args()
    for name in options.checks:
        check, runs = CHECKS[name]
        print(f"\n{name}")
        with tempfile.TemporaryDirectory() as scratch:
            print_table(["Change", "Timed, s", "Found"], check(Path(scratch), options.runs or runs))


if __name__ == "__main__":
    main()
