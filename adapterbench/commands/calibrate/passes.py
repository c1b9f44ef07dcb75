"""The worker's side of `calibrate`: the base against a control and against planted costs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from adapterbench.commands.calibrate.analysis import PLANTED, Costs, Planted, spread_cost
from adapterbench.engines.transformers.arms import Arm
from adapterbench.engines.transformers.passes import run_passes
from adapterbench.engines.transformers.passes.bench import set_up
from adapterbench.engines.transformers.passes.timing import time_once
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.events import Progress, Report
from adapterbench.stats.samples import BASE
from adapterbench.worker.timing.in_process import InProcess
from adapterbench.worker.timing.turns import Request, StepCallbacks


def calibrate(experiment: Experiment, report: Report) -> None:
    with set_up(experiment, report) as bench:
        # The planted arms run the base's model, so they are warm when it is.
        run_passes(bench, {"warm_up"}, report)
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
        run_passes(bench, {"timing"}, report)


def one_fresh_run(experiment: Experiment, report: Report) -> None:
    """Warms up and times the arms. It is the worker of each run that `--processes` adds."""
    with set_up(experiment, report) as bench:
        run_passes(bench, {"warm_up", "timing"}, report)


def plant(control: Arm, costs: Costs, timer: InProcess) -> Arm:
    """Returns an arm that runs as `control` does, and spends `costs` on top."""

    def run(model: Any, request: Request, callbacks: StepCallbacks) -> Any:
        return control.run(model, request, _Delayed(callbacks, costs[request.category], timer))

    return replace(control, run=run)


@dataclass
class _Delayed(StepCallbacks):
    """Spins for a step's planted cost before it reports the end of that step."""

    inner: StepCallbacks
    costs: Mapping[int, float]
    timer: InProcess
    step: int = 0

    def end_slice(self) -> None:
        self.inner.end_slice()

    def end_step(self, phase: str) -> None:
        if cost := self.costs.get(self.step):
            # The cost must not hide behind queued work. It spins because a sleep would overshoot.
            self.timer.device.synchronize()
            until = self.timer.clock() + cost
            while self.timer.clock() < until:
                pass
        self.step += 1
        self.inner.end_step(phase)
