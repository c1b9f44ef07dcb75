"""The worker of `explain`. It times the adapter beside its remedies, and then module by module."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from adapterbench.commands.explain.counting import count_work
from adapterbench.commands.explain.events import ATTRIBUTION, ModuleTimes
from adapterbench.commands.explain.instrumentation import choose_modules, watching
from adapterbench.commands.explain.profiling import profile_operators
from adapterbench.engines.transformers.arms import Arm
from adapterbench.engines.transformers.passes import run_passes
from adapterbench.engines.transformers.passes.bench import Bench, set_up
from adapterbench.engines.transformers.passes.isolation import load_with_scales
from adapterbench.engines.transformers.passes.timing import lineup_of
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.events import Report
from adapterbench.worker.timing.loop import Outputs, time_arms
from adapterbench.worker.timing.rule import StoppingRule
from adapterbench.worker.timing.turns import Request, StepCallbacks

_SHARE_OF_BUDGET = 0.5

Span = tuple[int, int, Any, Any]
"""A module's index, the slice of the step in which it ran, and its start and end."""


def explain(experiment: Experiment, report: Report) -> None:
    with set_up(experiment, report, loaded=load_with_scales(experiment, report)) as bench:
        run_passes(bench, {"memory", "warm_up", "timing", "outputs"}, report)
        pair = replace(bench, arms=[bench.arms[0], bench.subject])
        modules = choose_modules(pair)
        report(modules)
        time_modules(pair, modules.names, report)
        outline = count_work(pair, modules.names, report)
        profile_operators(pair, modules.names, outline, report)


def time_modules(bench: Bench, names: Sequence[str], report: Report) -> None:
    """Times the named modules in each arm. An arm's output is its `ModuleTimes` by phase.

    torch's profiler adds microseconds to every operator, which is as much as a small adapter's
    operators cost. A timer costs both arms the same.
    """
    stamp = partial(bench.device.stamp, bench.timer.clock)

    def run(arm: Arm, model: nn.Module, request: Request, callbacks: StepCallbacks) -> _ModuleTimer:
        timer = _ModuleTimer(callbacks, stamp)
        with watching(model, names, timer):
            arm.run(model, request, timer)
        return timer

    def seconds(steps: list[list[Span]]) -> ModuleTimes:
        found = ModuleTimes(
            seconds=[[0.0] * len(names) for _ in steps], slices=[[0] * len(names) for _ in steps]
        )
        for step, spans in enumerate(steps):
            for index, slice_index, start, end in spans:
                found.seconds[step][index] += bench.device.between(start, end)
                found.slices[step][index] = slice_index
        return found

    def by_module(request: Request, timers: Outputs) -> Outputs:
        return {
            arm: {phase: seconds(steps) for phase, steps in timer.steps.items()}
            for arm, timer in timers.items()
        }

    watched = replace(bench, arms=[replace(arm, run=partial(run, arm)) for arm in bench.arms])
    lineup = replace(lineup_of(watched), digest=by_module)
    rule = StoppingRule.in_share_of(bench.experiment, _SHARE_OF_BUDGET)
    time_arms(lineup, bench.requests, rule, report, ATTRIBUTION)


class _ModuleTimer(StepCallbacks):
    """Records a `Span` for each call of a watched module, and passes the step's callbacks on."""

    def __init__(self, callbacks: StepCallbacks, stamp: Callable[[], Any]) -> None:
        self._callbacks = callbacks
        self._stamp = stamp
        self._running: tuple[int, int, Any] | None = None
        self._slice = 0
        self._spans: list[Span] = []
        self.steps: dict[str, list[list[Span]]] = {}

    def enter(self, index: int, inputs: Any = None) -> None:
        self._running = index, self._slice, self._stamp()

    def leave(self) -> None:
        if self._running:
            self._spans.append((*self._running, self._stamp()))
            self._running = None

    def end_slice(self) -> None:
        self._slice += 1
        self._stopped_during(self._callbacks.end_slice)

    def end_step(self, phase: str) -> None:
        def callback() -> None:
            self.steps.setdefault(phase, []).append(self._spans)
            self._spans = []
            self._slice = 0
            self._callbacks.end_step(phase)

        self._stopped_during(callback)

    def _stopped_during(self, callback: Callable[[], None]) -> None:
        """Runs the callback with the current module's timer stopped.

        A step may end inside a module, and the other arm runs meanwhile.
        """
        running = self._running
        self.leave()
        callback()
        if running:
            self.enter(running[0])
