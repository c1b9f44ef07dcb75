"""Runs an unchanged suite of 20 small experiments again and again, and diffs every pair of runs."""

import argparse
import itertools
import shutil
from pathlib import Path
from typing import Any

from adapterbench.commands.diff.analysis import Diff, diff
from adapterbench.storage.result_sets import from_path
from benchmarks.common import OUTPUT, fresh_process, print_table
from benchmarks.small_model import DORA, LORA, PREFIX, save_small_model, write_experiment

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    suite = OUTPUT / "alarms"
    model = save_small_model(suite / "model")
    for number, adapter in enumerate(ADAPTERS):
        folder = suite / "experiments" / adapter["peft_type"].lower() / str(number)
        write_experiment(folder, model, adapter, num_inference_runs=5, max_new_tokens=8)
    runs = [_run(suite, number) for number in range(parser.parse_args().runs)]
    diffs = [
        diff(old, new, threshold=1.0)
        for old, new in itertools.permutations(map(from_path, runs), 2)
    ]
    print_table(
        ["Suite runs", "Diffs", "Intervals in each", "Diffs with an alarm", "With a rise past 1"],
        [
            [
                len(runs),
                len(diffs),
                diffs[0].comparisons,
                sum(each.regressions > 0 for each in diffs),
                sum(map(_any_rise, diffs)),
            ]
        ],
    )


def _run(suite: Path, number: int) -> str:
    # The override keeps the results out of the tracked folder.
    printed, _ = fresh_process("run.py", suite, "--force", "--json", "--set", "quality=false")
    shutil.rmtree(kept := suite / f"run-{number}", ignore_errors=True)
    kept.mkdir()
    for result in printed["results"]:
        assert result["run_info"]["status"] == "success", result["run_info"]["error"]
        shutil.move(result["path"], kept)
    return str(kept)


def _any_rise(found: Diff) -> bool:
    """What a bare threshold, with no interval, would have raised an alarm for."""
    arms = (arm for change in found.experiments for arm in change.arms.values())
    return any((arm.change_points or 0) > found.threshold for arm in arms)


if __name__ == "__main__":
    main()
