"""The worker's side of `calibrate`: the base against a control and against planted costs."""

from dataclasses import replace

from adapterbench.experiment import Experiment
from adapterbench.schema.messages import Progress, Report
from adapterbench.stats.samples import BASE
from adapterbench.studies.calibrate.planted import plant
from adapterbench.studies.calibrate.recovery import PLANTED, Planted, spread_cost
from adapterbench.worker.passes.bench import set_up
from adapterbench.worker.passes.timing import time_in_lockstep, time_once, warm_up


def calibrate(experiment: Experiment, report: Report) -> None:
    with set_up(experiment, report) as bench:
        # The planted arms run the base's model, so they are warm when it is.
        warm_up(bench, max(experiment.settings.warmup_runs, 1), report)
        base_alone = replace(bench, arms=bench.arms[:1])
        report(Progress("sizing"))
        base_runs = {
            category: time_once(base_alone, requests[0])[0]
            for category, requests in bench.requests.items()
        }
        for spec in experiment.arms:
            if not spec.deferred:
                continue
            size_pct, shape = PLANTED[spec.name]
            costs = {
                category: spread_cost(shape, size_pct / 100 * run.total(BASE), run.steps)
                for category, run in base_runs.items()
            }
            bench.arms.append(plant(replace(bench.arms[0], spec=spec), costs, bench.timer))
            report(Planted(spec.name, costs))
        time_in_lockstep(bench, report)


def one_fresh_run(experiment: Experiment, report: Report) -> None:
    """Warms up and times the arms. It is the worker of each run that `--processes` adds."""
    with set_up(experiment, report) as bench:
        warm_up(bench, max(experiment.settings.warmup_runs, 1), report)
        time_in_lockstep(bench, report)
