"""Checks that `diff`, `versions` and `bisect` catch a real slowdown, and raise no false alarm."""

import itertools
import random
import shutil
from dataclasses import dataclass
from statistics import harmonic_mean
from typing import Any

from benchmarks.harness import (
    DEFAULT_EXPERIMENT,
    Table,
    judged,
    main,
    overhead_text,
    product,
    repeats,
    scratch_suite,
    write_copies,
)
from benchmarks.planted_peft import LORA_LAYER, commit_each, copy_peft, spinning
from benchmarks.small_model import DORA, LORA, PREFIX, save_small_model, write_experiment

SEED = 42
"""The default seed. Setting it keeps a result out of results/."""
THRESHOLD = "--threshold=1"
TARGETS = {"target_modules": LORA["target_modules"]}
ADAPTERS: list[dict[str, Any]] = [
    *(LORA | {"r": rank} for rank in (1, 2, 4, 8, 16, 32)),
    *(DORA | {"r": rank} for rank in (4, 16)),
    *(PREFIX | {"num_virtual_tokens": count} for count in (5, 20)),
    LORA | {"target_modules": "all-linear"},
    {"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 20},
    *({"peft_type": method} for method in ("IA3", "LN_TUNING")),
    *({"peft_type": m} | TARGETS for m in ("LOHA", "LOKR", "VERA", "MISS", "HRA", "DELORA")),
]


def alarms(runs: int = 5, experiments: int = len(ADAPTERS)) -> None:
    """Runs an unchanged suite of small experiments again and again, and diffs each pair of runs."""
    if runs < 2:
        raise SystemExit("A diff needs two runs. Give --runs 2 or more.")
    with scratch_suite() as suite:
        model = save_small_model(suite / "model")
        for number, adapter in enumerate(ADAPTERS[:experiments]):
            folder = suite / "experiments" / adapter["peft_type"].lower() / str(number)
            write_experiment(folder, model, adapter, num_inference_runs=5, max_new_tokens=8)
        kept = []
        for number in repeats(runs):
            kept.append(suite / f"run-{number}")
            kept[-1].mkdir()
            for result in product("experiments", "--force", cwd=suite, quality=False).results:
                shutil.move(suite / result["path"], kept[-1])
        pairs = itertools.permutations(kept, 2)
        diffs = [product("diff", old, new, THRESHOLD).json for old, new in pairs]
    alarmed = sum(diff["regressions"] > 0 for diff in diffs)
    headings = ["Diffs", "Intervals in each", "Diffs with an alarm", "With a rise past 1"]
    Table(*headings, aim="an alarm in at most one diff of ten").add(
        len(diffs),
        diffs[0]["comparisons"],
        judged(alarmed, met=alarmed <= len(diffs) / 10),
        sum(map(_has_a_rise, diffs)),
    )


def _has_a_rise(diff: Any) -> bool:
    """Says whether a bare threshold, with no interval, would have raised an alarm."""
    arms = (arm for change in diff["experiments"] for arm in change["arms"].values())
    return any((arm["change_points"] or 0) > diff["threshold"] for arm in arms)


@dataclass(frozen=True)
class DefaultLora:
    """What a generation of the default experiment takes on this machine."""

    seconds: dict[str, float]
    """The time of the base and of the adapter."""
    lora_calls: int

    @classmethod
    def measure(cls) -> "DefaultLora":
        result = product(DEFAULT_EXPERIMENT, time_budget_s=15, arms=["adapter"]).result
        info = result["generation_info"]
        # A change is the mean over the categories, so it goes by the harmonic mean of their times.
        seconds = {
            name: harmonic_mean([each["total_time"] for each in arm["by_category"].values()])
            for name, arm in info["arms"].items()
        }
        layers = len(result["meta_info"]["adapted_modules"])
        return cls(seconds=seconds, lora_calls=layers * info["overall"]["generated_tokens"])

    def slowdown(self, percent: float, of: str) -> dict[str, str]:
        """Returns code for PEFT that costs the LoRA a percentage of an arm's time."""
        return {LORA_LAYER: spinning(percent / 100 * self.seconds[of] / self.lora_calls)}


def rise(runs: int = 3, points: float = 3.0, suite_size: int = 50) -> None:
    """Slows the default LoRA by some points, and asks `diff`, alone and as part of a suite."""
    slowdown = DefaultLora.measure().slowdown(points, of="base")
    clean = product(DEFAULT_EXPERIMENT, seed=SEED).result
    table = Table("Experiments", "Change, points", "Interval", "Caught", aim="each is caught")
    for _ in repeats(runs):
        with scratch_suite() as top:
            peft = copy_peft(top / "peft", slowdown)
            env = {"PYTHONPATH": str(peft / "src")}
            slowed = product(DEFAULT_EXPERIMENT, env=env, seed=SEED).result
            # Only the number of the other experiments matters to the interval, so copies will do.
            for size in sorted({1, suite_size}):
                old = write_copies(top / f"old-{size}", [clean], size, day=1)
                new = write_copies(top / f"new-{size}", [slowed], size, day=2)
                arm = product("diff", old, new, THRESHOLD).json["experiments"][0]["arms"]["adapter"]
                caught = judged(arm["regression"], met=arm["regression"])
                table.add(size, arm["change_points"], arm["change_ci_points"], caught)


def same(runs: int = 10) -> None:
    """Asks `versions` about two equal copies of PEFT, on three small experiments."""
    table = Table("Changes", "Timed, s", "Regressions", aim="no regression")
    with scratch_suite() as suite:
        model, peft = save_small_model(suite / "model"), copy_peft(suite / "peft")
        for name, adapter in {"lora": LORA, "dora": DORA, "prefix": PREFIX}.items():
            write_experiment(suite / "experiments" / name, model, adapter, time_budget_s=4)
        for _ in repeats(runs):
            found = product("versions", "experiments", "--old", peft, cwd=suite, seed=SEED).json
            changes = found["experiments"]
            table.add(
                ", ".join(overhead_text(change, "change") for change in changes),
                round(sum(change["timed_s"] for change in changes)),
                judged(found["regressions"], met=not found["regressions"]),
            )


def slower(runs: int = 5, budget: float = 85.0) -> None:
    """Asks `versions` about a PEFT in which the default LoRA takes 2% longer."""
    slowdown = DefaultLora.measure().slowdown(2, of="adapter")
    table = Table("Change", "Timed, s", "Found", aim="each is caught")
    with scratch_suite() as top:
        sides = ["--old", copy_peft(top / "old"), "--new", copy_peft(top / "new", slowdown)]
        for _ in repeats(runs):
            found = product("versions", DEFAULT_EXPERIMENT, *sides, time_budget_s=budget).json
            [change] = found["experiments"]
            reasons = judged("; ".join(change["reasons"]) or "nothing", met=bool(change["reasons"]))
            table.add(overhead_text(change, "change"), round(change["timed_s"]), reasons)


def bisect(runs: int = 3, commits: int = 30) -> None:
    """Asks `bisect` for the one commit of PEFT that makes the default LoRA take 5% longer."""
    slowdown = DefaultLora.measure().slowdown(5, of="adapter")
    numbers = range(1, commits + 1)
    table = Table("Change", "Timed, s", "Planted in", "Found", aim="the planted commit is named")
    for place in random.Random(0).sample(numbers, min(runs, commits)):
        with scratch_suite() as top:
            repo = copy_peft(top / "peft")
            history = commit_each(repo, [slowdown if n == place else {} for n in numbers])
            ends = ["--good", history[0], "--bad", history[-1]]
            found = product("bisect", DEFAULT_EXPERIMENT, "--repo", repo, *ends, seed=SEED).json
        named = history.index(found["commit"]) if found["commit"] else found["reason"]
        timed_s = round(sum(step["timed_s"] for step in found["steps"]))
        table.add(overhead_text(found, "change"), timed_s, place, judged(named, met=named == place))


if __name__ == "__main__":
    main(alarms, rise, same, slower, bisect)
