"""`serving`: many adapters on one base."""

import tempfile
from dataclasses import replace

from adapterbench.experiment import Experiment
from adapterbench.schema.messages import Report
from adapterbench.studies.serving.events import REPEATS
from adapterbench.studies.serving.mixing import measure_mixed_batch
from adapterbench.studies.serving.operations import Operations
from adapterbench.studies.serving.pool import AdapterPool
from adapterbench.worker.passes.bench import set_up
from adapterbench.worker.passes.timing import time_in_lockstep, warm_up


def serving(experiment: Experiment, report: Report) -> None:
    settings = experiment.settings
    with set_up(experiment, report) as bench, tempfile.TemporaryDirectory() as folder:
        pool = AdapterPool(bench, folder, report)
        everything = replace(bench, arms=[*bench.arms, *pool.arms])
        operations = Operations(bench, pool, report)
        warm_up(everything, max(settings.warmup_runs, 1), report)
        # Merging is set against decoding, so it is timed on either side of it.
        operations.time(REPEATS // 2)
        time_in_lockstep(everything, report)
        operations.time(REPEATS - REPEATS // 2)
        measure_mixed_batch(bench, pool, report)
