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

from adapterbench.experiment.loading import load_one
from adapterbench.schema.messages import Measurements
from adapterbench.stats.compare import overall
from adapterbench.stats.estimate import Estimate
from adapterbench.worker.passes import measure
from benchmarks.common import print_table
from benchmarks.neighbour import CONDITIONS, condition
from benchmarks.small_model import save_small_model, write_experiment


def trial(folder: Path) -> Estimate:
    measured = Measurements()
    measure(load_one(folder), measured.add)
    return overall(measured.generations, "control")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    trials = parser.parse_args().trials
    rows = []
    # transformers imports these on first use, which would be once in every trial.
    for name in ("LlamaForCausalLM", "PreTrainedTokenizerFast"):
        getattr(transformers, name)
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
                estimates = [pool.apply(trial, [folder]) for _ in range(trials)]
            values = [estimate.value for estimate in estimates]
            bounds = [estimate.interval() or (0.0, 0.0) for estimate in estimates]
            halves = [(high - low) / 2 for low, high in bounds]
            held = sum(low <= 0 <= high for low, high in bounds)
            figures = f"{fmean(values):+.2f}", f"{stdev(values):.2f}", f"{median(halves):.2f}"
            rows.append([load, f"{held} of {trials}", *figures])
    print_table(["Machine", "Hold zero", "Mean", "SD", "Half-width"], rows)


if __name__ == "__main__":
    main()
