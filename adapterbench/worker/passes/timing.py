"""The timing pass: warm up, then run the arms in lockstep until the sampling plan says stop."""

import gc
import math
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from adapterbench.experiment import Experiment
from adapterbench.schema.messages import Event, GenerationTimed, Note, Progress, Report, Stopped
from adapterbench.stats.samples import Generation
from adapterbench.worker.engines.interface import Request, Requests, StepCallbacks
from adapterbench.worker.passes.bench import Bench
from adapterbench.worker.passes.compilation import graphs_compiled
from adapterbench.worker.passes.neighbours import watching_neighbours
from adapterbench.worker.passes.roster import Roster
from adapterbench.worker.passes.sampling import SamplingPlan
from adapterbench.worker.passes.smoke_runs import run_briefly, smallest
from adapterbench.worker.process import resumptions, settle_allocator

BRIEF_S = 0.15
_TRIES = 3
_PAUSE_S = 2.0
TimeOnce = Callable[[Request], tuple[Generation, dict[str, Any]]]
"""Runs every arm on one request. Also returns their outputs."""


def warm_up(bench: Bench, runs: int, report: Report) -> None:
    """On the arms' own models: what a copy prepared on first use, every later copy would redo."""
    for _ in range(runs):
        for group in bench.requests.values():
            report(Progress("warm_up"))
            for arm in bench.arms:
                arm.job(group[0])(StepCallbacks())


def warm_up_briefly(bench: Bench, report: Report) -> None:
    """The first steps of the smallest input for each arm, and of the largest for the base."""
    report(Progress("warm_up"))
    for arm in bench.arms:
        arm.job(bench.workload.shortened(smallest(bench.requests)))(StepCallbacks())
    requests = (request for group in bench.requests.values() for request in group)
    run_briefly(bench.arms[0].copy(), max(requests, key=lambda request: request.size))


class _Pauses:
    """Time in which the run stood still, as after Ctrl-Z. It spends no budget."""

    def __init__(self, report: Report) -> None:
        self._report, self.seconds = report, 0.0

    def clock(self) -> float:
        return time.perf_counter() - self.seconds

    def report(self, event: Event) -> None:
        """Ctrl-Z stops only the parent, and the worker then waits here for its reply."""
        started = time.perf_counter()
        self._report(event)
        if (waited := time.perf_counter() - started) > _PAUSE_S:
            self.seconds += waited

    def note(self) -> None:
        if self.seconds:
            text = f"The run was paused for {self.seconds:.0f} s. That is in no time or budget."
            self._report(Note(text))


def time_in_lockstep(
    bench: Bench,
    report: Report,
    is_enough: Callable[[Generation], bool] | None = None,
    least_rounds: int = 1,
) -> None:
    """`is_enough` is given each generation, and may end the timing early."""
    with watching_neighbours(bench.device, report):
        time_rounds(
            *(bench.experiment, bench.requests, len(bench.arms), partial(time_once, bench)),
            *(bench.workload.render, report, is_enough, least_rounds),
        )


def time_by_roster(bench: Bench, like_the_base: Collection[str], report: Report) -> None:
    """As `time_in_lockstep`, where an arm may sit a generation out."""
    experiment, specs = bench.experiment, [arm.spec for arm in bench.arms]
    roster = Roster(
        specs, like_the_base, experiment.settings, bench.prompt_counts, experiment.grace_s
    )
    # The roster keeps the budgets of a group. This one only has to outlast them.
    if (members := len({spec.member for spec in specs[1:]})) > 1:
        budget = experiment.unhurried().settings.time_budget_s
        experiment = experiment.changed(time_budget_s=budget and budget * members)

    def once(request: Request) -> tuple[Generation, dict[str, Any]]:
        due = roster.arms_for(request.category)
        return time_once(replace(bench, arms=[a for a in bench.arms if a.name in due]), request)

    def is_enough(generation: Generation) -> bool:
        roster.record(generation)
        return roster.is_done

    def relay(event: Event) -> None:
        if isinstance(event, Stopped) and roster.is_done:
            event = Stopped("time_budget_s")
        elif isinstance(event, Progress) and event.seconds_left and members > 1:
            event = replace(event, seconds_left=min(event.seconds_left, roster.seconds_left()))
        report(event)

    with watching_neighbours(bench.device, report):
        time_rounds(
            experiment, bench.requests, len(specs), once, bench.workload.render, relay, is_enough
        )


def time_rounds(
    experiment: Experiment,
    requests: Requests,
    arms: int,
    once: TimeOnce,
    render: Callable[[Request, Any], str],
    report: Report,
    is_enough: Callable[[Generation], bool] | None = None,
    least_rounds: int = 1,
) -> None:
    """For any engine."""
    factor, seen, pauses = experiment.budget_factor(arms), set(), _Pauses(report)
    counts = {category: len(group) for category, group in requests.items()}
    plan = SamplingPlan(
        experiment.settings, counts, pauses.clock, factor, least_rounds, experiment.grace_s
    )
    settle_allocator()
    with collector_paused():
        for category, index in plan:
            pauses.report(Progress("timing", plan.seconds_left()))
            request = requests[category][index]
            generation, outputs = _time_steady_state(experiment, once, request, pauses)
            texts = None
            if (category, index) not in seen:
                seen.add((category, index))
                texts = {arm: render(request, output) for arm, output in outputs.items()}
            plan.record(generation)
            pauses.report(GenerationTimed(generation, texts))
            gc.collect(0)
            if is_enough and is_enough(generation):
                break
    pauses.note()
    report(Stopped(plan.stopped_by))


def time_aside(
    bench: Bench, share: float, stage: str, event_of: Callable[[Generation], Event], report: Report
) -> None:
    """Generations that are no part of the result's own timing, in a share of its budget."""
    settings = bench.experiment.changed(precision_pct=None).settings
    pauses = _Pauses(report)
    plan = SamplingPlan(settings, bench.prompt_counts, pauses.clock, share)
    with collector_paused():
        for category, index in plan:
            pauses.report(Progress(stage, plan.seconds_left()))
            once, request = partial(time_once, bench), bench.requests[category][index]
            generation = _time_steady_state(bench.experiment, once, request, pauses)[0]
            pauses.report(event_of(generation))
            gc.collect(0)
    pauses.note()


def _time_steady_state(
    experiment: Experiment, once: TimeOnce, request: Request, pauses: _Pauses
) -> tuple[Generation, dict[str, Any]]:
    """Repeats a generation in which torch compiled something, or this process was stopped."""
    tries = 0
    while tries < _TRIES:
        graphs, resumed, started = graphs_compiled(), len(resumptions), time.perf_counter()
        timed = once(request)
        if len(resumptions) > resumed:
            pauses.seconds += time.perf_counter() - started
        elif graphs_compiled() == graphs:
            return timed
        else:
            tries += 1
    raise experiment.error(
        "torch_compile", "this adapter compiles again in every generation. Turn it off."
    )


def time_once(bench: Bench, request: Request) -> tuple[Generation, dict[str, Any]]:
    # Two copies of one model differ by up to a percent, by where their Python objects lie. New
    # copies each time, made in a new order, turn that bias into noise that the interval can see.
    shuffled = bench.scheduler.rng.sample(bench.arms, len(bench.arms))
    jobs = {arm.name: arm.copy().job(request) for arm in shuffled}
    # Copying leaves the caches cold, which costs about a millisecond. Only a brief generation
    # notices that, and can also afford to run twice.
    brief = bench.last_took.get(request.category, math.inf) < BRIEF_S
    for name, job in jobs.items():
        key = name, request.category, request.index
        # An accelerator plans its kernels for each new shape, and the first arm would pay for all.
        if brief or (bench.device.kind != "cpu" and key not in bench.seen):
            job(StepCallbacks())
        bench.seen.add(key)
    runs = {arm.name: bench.engine.start(jobs[arm.name], arm.activate) for arm in bench.arms}
    times, outputs = bench.scheduler.run(runs)
    lockstep = bench.scheduler.pairing == "step"
    generation = Generation(
        request.category, request.index, request.size, times, lockstep, bench.allowance
    )
    bench.last_took[request.category] = generation.total(generation.arms[0])
    return generation, outputs


@contextmanager
def collector_paused() -> Iterator[None]:
    """A collection walks the objects of all arms, and would be billed to the running one."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
