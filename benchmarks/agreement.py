"""Whether lockstep moves the answer: step pairing against plain, whole generations.

The model is small, so that a switch between arms is as large a part of a step as it can be. The two
ways alternate in short blocks, so that both see the same state of the machine. That model is never
sliced, so sliced and unsliced steps are compared on the default one.
"""

import argparse
import gc
import random
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from adapterbench.engines.transformers.arms.sharing import shared_copy
from adapterbench.engines.transformers.passes.bench import set_up
from adapterbench.engines.transformers.passes.timing import time_once, warm_up
from adapterbench.engines.transformers.tasks.steps import SplitPoints
from adapterbench.experiment.loading import load_one
from adapterbench.settings.layers import Layer
from adapterbench.stats.overhead import overall
from adapterbench.stats.samples import Generation
from adapterbench.worker.process import collector_paused
from benchmarks.common import DEFAULT_EXPERIMENT, plain_generate, print_table
from benchmarks.neighbour import add_condition, condition
from benchmarks.small_model import DORA, LORA, PREFIX, PROMPTS, save_small_model, write_experiment

WHOLE_PAIRS_PER_BLOCK = 4


def compare_ways(folder: Path, seconds: float) -> list[str]:
    stepped, whole = [], []
    with set_up(load_one(folder), lambda event: None) as bench:
        warm_up(bench, 3, lambda event: None)
        request = bench.requests["short"][0]
        # A collection takes as long as several generations, and would swamp the plain sums.
        gc.disable()
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            stepped.append(time_once(bench, request)[0])
            # Plain runs need new copies too, or they would measure one accident of layout.
            models = [(arm.name, shared_copy(arm.model)) for arm in random.sample(bench.arms, 2)]
            for _, copy in models:
                plain_generate(copy, request)
            for _ in range(WHOLE_PAIRS_PER_BLOCK):
                took = {name: plain_generate(m, request) for name, m in random.sample(models, 2)}
                whole.append((took["base"], took["adapter"]))
            gc.collect(0)
        gc.enable()
    base, adapter = np.array(whole).T
    ratio = adapter.sum() / base.sum()
    error = 100 * np.sqrt(((adapter - ratio * base) ** 2).sum()) / base.sum()
    step, plain = overall(stepped, "adapter"), 100 * (ratio - 1)
    return [
        f"{step.value:+.2f} ({(step.variance or 0) ** 0.5:.2f})",
        f"{plain:+.2f} ({error:.2f})",
        str(len(whole)),
        f"{step.value - plain:+.2f}",
    ]


def compare_slicing(seconds: float) -> list[str]:
    """On the default model, which is large enough to be sliced. The two ways take turns."""
    experiment = load_one(DEFAULT_EXPERIMENT, [Layer("benchmark", {"arms": ["adapter"]})])
    timed: dict[bool, list[Generation]] = {True: [], False: []}
    with set_up(experiment, lambda event: None) as bench, collector_paused():
        warm_up(bench, 1, lambda event: None)
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            for request in (group[0] for group in bench.requests.values()):
                call = replace(
                    request.payload, splits=dict.fromkeys(request.payload.splits, SplitPoints())
                )
                for sliced in random.sample([True, False], 2):
                    timed[sliced].append(
                        time_once(bench, request if sliced else replace(request, payload=call))[0]
                    )
                gc.collect(0)
    found = [overall(generations, "adapter") for generations in timed.values()]
    cells = (f"{e.value:+.2f} ({(e.variance or 0) ** 0.5:.2f})" for e in found)
    return [*cells, str(len(timed[True])), f"{found[0].value - found[1].value:+.2f}"]


def compare_all(seconds: float, only_slicing: bool) -> None:
    rows = []
    headings = ["Sliced, % (SE)", "Unsliced, % (SE)", "Generations of each", "Difference"]
    print_table(headings, [compare_slicing(2 * seconds)])
    if only_slicing:
        return
    with tempfile.TemporaryDirectory() as scratch:
        model = save_small_model(Path(scratch, "model"))
        for name, adapter in {"LoRA": LORA, "DoRA": DORA, "Prefix tuning": PREFIX}.items():
            prompts = {"short": PROMPTS["short"]}
            folder = write_experiment(
                Path(scratch, name), model, adapter, prompts, arms=["adapter"], max_new_tokens=8
            )
            rows.append([name, *compare_ways(folder, seconds)])
    print_table(["Method", "Step, % (SE)", "Whole, % (SE)", "Whole pairs", "Difference"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="for each method")
    parser.add_argument("--only-slicing", action="store_true")
    add_condition(parser)
    options = parser.parse_args()
    with condition(options.condition):
        compare_all(options.seconds, options.only_slicing)


if __name__ == "__main__":
    main()
