"""How often the control's 95% interval holds zero, on a small model.

Each trial is a new process that loads the model and builds its arms. It is forked from one that
has imported torch, which would otherwise take most of the time.
"""

import argparse
import gc
import multiprocessing
import tempfile
from pathlib import Path
from statistics import fmean, median, stdev

import transformers

from adapterbench.engines.transformers.arms.quantizer import import_what_peft_will
from adapterbench.engines.transformers.passes.bench import set_up
from adapterbench.engines.transformers.passes.timing import time_in_lockstep, warm_up
from adapterbench.errors import TooBusy
from adapterbench.experiment.loading import load_one
from adapterbench.schema.events import Measurements
from adapterbench.stats.estimate import Estimate
from adapterbench.stats.overhead import overall
from benchmarks.common import print_table
from benchmarks.neighbour import CONDITIONS, condition
from benchmarks.small_model import save_small_model, write_experiment


def trial(folder: Path) -> Estimate | None:
    measured = Measurements()
    try:
        with set_up(load_one(folder), measured.add) as bench:
            warm_up(bench, 1, measured.add)
            time_in_lockstep(bench, measured.add)
    except TooBusy:
        return None
    return overall(measured.generations, "control")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    trials = parser.parse_args().trials
    rows = []
    # transformers imports these on first use, which would be once in every trial.
    for name in ("LlamaForCausalLM", "PreTrainedTokenizerFast"):
        getattr(transformers, name)
    import_what_peft_will()
    gc.freeze()
    pool = multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1)
    with tempfile.TemporaryDirectory() as scratch, pool:
        # In a child too: threads that torch has started do not survive a fork.
        model = pool.apply(save_small_model, [Path(scratch, "model")])
        folder = write_experiment(
            Path(scratch, "control"),
            model,
            arms=["control"],
            num_inference_runs=3,
            max_new_tokens=8,
        )
        for load in CONDITIONS:
            with condition(load, at_most_s=20 * trials):
                estimates = [found for _ in range(trials) if (found := pool.apply(trial, [folder]))]
            values = [estimate.value for estimate in estimates]
            bounds = [estimate.interval() or (0.0, 0.0) for estimate in estimates]
            halves = [(high - low) / 2 for low, high in bounds]
            held = sum(low <= 0 <= high for low, high in bounds)
            figures = f"{fmean(values):+.2f}", f"{stdev(values):.2f}", f"{median(halves):.2f}"
            rows.append([load, f"{held} of {len(estimates)}", *figures])
    print_table(["Machine", "Hold zero", "Mean", "SD", "Half-width"], rows)


if __name__ == "__main__":
    main()
