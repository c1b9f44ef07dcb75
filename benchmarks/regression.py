"""Slows the default experiment's adapter by 3 points, and asks `diff` whether it notices."""

import argparse
import os
import time
from dataclasses import replace
from typing import Any
from unittest.mock import patch

from adapterbench.commands.diff.analysis import diff
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.loading import load_one
from adapterbench.runner import run_experiment
from adapterbench.schema.events import Report
from adapterbench.settings.layers import Layer
from adapterbench.storage.result_sets import Entry, ResultSet, from_path
from benchmarks.common import DEFAULT_EXPERIMENT, print_table

POINTS = 3.0
SUITE_SIZE = 50
_SHARE = "PLANTED_SHARE"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--clean", help="A result of the default experiment on this machine.")
    options = parser.parse_args()
    # An override, even an empty one, keeps the results out of the tracked folder.
    experiment = load_one(DEFAULT_EXPERIMENT, [Layer("benchmark", {})])
    clean = from_path(options.clean or str(run_experiment(experiment).path))
    usual = clean.entries[0].result.headline["adapter"].overhead_pct or 0.0
    os.environ[_SHARE] = str(POINTS / (100 + usual))
    experiment = replace(experiment, name="planted-regression")
    rows = []
    for _ in range(options.runs):
        planted = from_path(
            str(run_experiment(experiment, job="benchmarks.regression:measure").path)
        )
        row: list[object] = []
        for old, new in ((clean, planted), _among_others(clean.entries[0], planted.entries[0])):
            arm = diff(old, new, 1.0).experiments[0].arms["adapter"]
            row += [arm.change_points] * (not row) + [arm.change_ci_points, arm.regression]
        rows.append(row)
    print_table(["Change", "Alone", "Caught", f"Among {SUITE_SIZE} experiments", "Caught"], rows)


def _among_others(clean: Entry, planted: Entry) -> tuple[ResultSet, ResultSet]:
    """Only their number matters to the interval."""

    def renamed(entry: Entry, name: str) -> Entry:
        result = entry.result.model_copy(deep=True)
        result.run_info.experiment_name = name
        return replace(entry, result=result)

    old, new = (
        ResultSet("suite", [renamed(entry, f"{number:03}") for number in range(SUITE_SIZE)])
        for entry in (clean, planted)
    )
    return old, new


def measure(experiment: Experiment, report: Report) -> None:
    """The worker's job: the usual one, with an adapter that spins for a share of each turn."""
    import adapterbench.engines.transformers.passes
    from adapterbench.engines.transformers import arms
    from adapterbench.worker.timing.turns import StepCallbacks

    share = float(os.environ[_SHARE])

    class Slowed(StepCallbacks):
        def __init__(self, callbacks: StepCallbacks) -> None:
            self._callbacks, self._since = callbacks, time.perf_counter()

        def end_slice(self) -> None:
            self._spin_then(self._callbacks.end_slice)

        def end_step(self, phase: str) -> None:
            self._spin_then(lambda: self._callbacks.end_step(phase))

        def _spin_then(self, mark: Any) -> None:
            until = (now := time.perf_counter()) + share * (now - self._since)
            while time.perf_counter() < until:
                pass
            mark()
            self._since = time.perf_counter()

    def slowed_run(adapter: Any, base: Any, run: arms.RunFunction) -> arms.RunFunction:
        return lambda model, request, callbacks: run(model, request, Slowed(callbacks))

    with patch.object(arms, "_blaming", slowed_run):
        adapterbench.engines.transformers.passes.measure(experiment, report)


if __name__ == "__main__":
    main()
