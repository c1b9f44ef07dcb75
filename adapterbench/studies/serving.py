"""`serving`: many adapters on one base."""

import tempfile
from dataclasses import replace

from adapterbench.events import Report
from adapterbench.experiment import Experiment
from adapterbench.measure.bench import set_up
from adapterbench.measure.timing import time_in_lockstep, warm_up
from adapterbench.results.serving import REPEATS
from adapterbench.studies.mixing import measure_mixed_batch
from adapterbench.studies.operations import Operations
from adapterbench.studies.stock import Stock
from adapterbench.studies.trials import plan_for


def serving(experiment: Experiment, report: Report) -> None:
    settings = experiment.settings
    with set_up(experiment, report) as bench, tempfile.TemporaryDirectory() as folder:
        stock = Stock(bench, folder, report)
        everything = replace(bench, arms=[*bench.arms, *stock.arms])
        operations = Operations(bench, stock, report)
        warm_up(everything, max(settings.warmup_runs, 1), report)
        # Merging is set against decoding, so it is timed on either side of it.
        operations.time(REPEATS // 2)
        time_in_lockstep(everything, plan_for(everything), report)
        operations.time(REPEATS - REPEATS // 2)
        measure_mixed_batch(bench, stock, report)
