"""Stub copies of PEFT that state their own cost, and a worker with made-up times for them."""

import runpy
from pathlib import Path

import numpy as np

from adapterbench.commands.versions.events import Order, OutputsCompared, SideWeighed, Unimportable
from adapterbench.commands.versions.timing import stopping_rule
from adapterbench.schema.events import Stopped, Timed
from adapterbench.schema.sections import OutputDifference
from adapterbench.stats.samples import Generation
from adapterbench.worker.timing.plan import Plan

STEP_S, STEPS = 0.1, 10


def stub(checkout, code=""):
    """COST is a factor on the time, which COSTS gives by experiment instead."""
    (package := checkout / "src/peft").mkdir(parents=True)
    (package / "__init__.py").write_text(f"COST, COSTS, MIB, OUTPUT = 1, {{}}, 100, 0\n{code}\n")
    (package / "peft_model.py").touch()
    return checkout


class Worker:
    def __init__(self, monkeypatch):
        monkeypatch.setattr("adapterbench.commands.versions.pairing.run_worker", self)
        self.rng, self.noise = np.random.default_rng(0), {}
        self.calls, self.interrupt_at = [], None

    def __call__(self, job, experiment, report, verbose):
        if len(self.calls) == self.interrupt_at:
            raise KeyboardInterrupt
        self.calls.append(experiment)
        order, sides = experiment.options_as(Order), {}
        for arm in experiment.arms:
            try:
                sides[arm.name] = runpy.run_path(str(Path(arm.peft, "peft/__init__.py")))
            except ImportError as error:
                return report(Unimportable(arm.name, str(error)))
            if order.memory:
                report(SideWeighed(arm.name, sides[arm.name]["MIB"] * 2**20, {}))
        if order.outputs:
            equal = sides["old"]["OUTPUT"] == sides["new"]["OUTPUT"]
            report(OutputsCompared({"unmerged": OutputDifference(unchanged=equal)}))
        if order.question:
            self._time(experiment, sides, order, report)
        return None

    def _time(self, experiment, sides, order, report):
        name, rule = (
            experiment.name,
            stopping_rule(experiment.changed(num_inference_runs=10_000), order),
        )
        plan = Plan(rule, experiment.arms, {"short": 1})
        for _ in plan:
            times = {
                side: STEP_S
                * values["COSTS"].get(name, values["COST"])
                * np.exp(self.rng.normal(0, self.noise.get(name, 0.03), (STEPS, 1)))
                for side, values in sides.items()
            }
            steps = {"decode": {side: each.tolist() for side, each in times.items()}}
            report(timed := Timed(Generation("short", 0, 1, steps)))
            plan.record(timed, 2 * STEP_S * STEPS)
        report(Stopped(plan.stopped_by()[None]))
