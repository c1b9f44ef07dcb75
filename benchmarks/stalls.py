"""Rare costs: a LoRA that stalls on a random 2% of its steps, and how clean runs widen."""

import argparse
import random
import time
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, median

from adapterbench import load
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.layers import Layer
from adapterbench.experiment.loading import load_one
from adapterbench.runner import run_experiment
from adapterbench.schema.messages import Report
from adapterbench.stats.compare import overall
from adapterbench.views.text import overhead_text
from benchmarks.common import DEFAULT_EXPERIMENT, ROOT, print_table
from benchmarks.estimators import alternatives, generations_of
from benchmarks.neighbour import add_condition, condition

STALL_S, SHARE = 0.2, 0.02


def stalling(experiment: Experiment, report: Report) -> None:
    """The worker's job: the usual timing, with a stall inside the adapter's forward."""
    from adapterbench.worker.passes.bench import set_up
    from adapterbench.worker.passes.timing import time_in_lockstep, warm_up

    def stall(*_: object) -> None:
        until = time.perf_counter() + STALL_S * (random.random() < SHARE)
        while time.perf_counter() < until:
            pass

    with set_up(experiment, report) as bench:
        warm_up(bench, 1, report)
        layers = (m for name, m in bench.subject.model.named_modules() if "lora_A." in name)
        next(layers).register_forward_hook(stall)
        time_in_lockstep(bench, report)


def one_stalled_run() -> list[str]:
    # An override, even an empty one, keeps the result out of the tracked folder.
    experiment = load_one(DEFAULT_EXPERIMENT, [Layer("benchmark", {})])
    outcome = run_experiment(replace(experiment, name="stalls"), job="benchmarks.stalls:stalling")
    sums, result = alternatives(str(outcome.path))["ratio of sums"], outcome.result
    warned = any(text.startswith("adapter stalled") for text in result.run_info.warnings)
    return [overhead_text(result.headline["adapter"]), f"{sums:+.1f}%", "yes" if warned else "no"]


def widening(paths: Sequence[str]) -> str:
    """The stored samples of each arm, with and without the reach for discounted time."""
    ratios = []
    for result in map(load, paths):
        for arm in result.headline if result.run_info.command == "run" else ():
            estimate = overall(generations_of(result), arm)
            if (bounds := estimate.interval()) and (half := estimate.half_width()):
                ratios.append((bounds[1] - bounds[0]) / 2 / half)
    wider = sum(ratio > 1.2 for ratio in ratios)
    return (
        f"Of {len(ratios)} intervals, {wider} grew by over a fifth. The median grew by "
        f"{median(ratios) - 1:.0%}, and the mean by {fmean(ratios) - 1:.0%}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("clean", nargs="*", default=sorted(map(str, ROOT.glob("results/*.json"))))
    add_condition(parser)
    options = parser.parse_args()
    print(widening(options.clean), end="\n\n")
    with condition(options.condition):
        runs = [one_stalled_run() for _ in range(options.runs)]
    print_table(["Overhead", "Plain sums", "Warned"], runs)


if __name__ == "__main__":
    main()
