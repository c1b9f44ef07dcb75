"""The timing pass: warm up, then run the arms in lockstep until the sampling plan says stop."""

import gc
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from adapterbench.schema.messages import GenerationTimed, Progress, Report, Stopped
from adapterbench.stats.samples import BASE, Generation
from adapterbench.worker.engines.interface import Request, StepCallbacks
from adapterbench.worker.passes.bench import Bench
from adapterbench.worker.passes.compilation import graphs_compiled
from adapterbench.worker.passes.neighbours import watching_neighbours
from adapterbench.worker.passes.sampling import SamplingPlan

BRIEF_S = 0.15
_TRIES = 3


def warm_up(bench: Bench, runs: int, report: Report) -> None:
    for _ in range(runs):
        for group in bench.requests.values():
            report(Progress("warm_up"))
            time_once(bench, group[0])


def time_in_lockstep(bench: Bench, report: Report) -> None:
    factor, seen = bench.experiment.budget_factor(len(bench.arms)), set()
    plan = SamplingPlan(bench.experiment.settings, bench.prompt_counts, budget_factor=factor)
    with collector_paused(), watching_neighbours(bench.device, report):
        for category, index in plan:
            report(Progress("timing", plan.seconds_left()))
            request = bench.requests[category][index]
            generation, outputs = _time_steady_state(bench, request)
            texts = None
            if (category, index) not in seen:
                seen.add((category, index))
                texts = {arm: bench.workload.render(request, out) for arm, out in outputs.items()}
            plan.record(generation)
            report(GenerationTimed(generation, texts))
            gc.collect(0)
    report(Stopped(plan.stopped_by))


def time_aside(bench: Bench, share: float, stage: str, report: Report) -> Iterator[Generation]:
    """Generations that are no part of the result's own timing, in a share of its budget."""
    settings = bench.experiment.changed(precision_pct=None).settings
    plan = SamplingPlan(settings, bench.prompt_counts, budget_factor=share)
    with collector_paused():
        for category, index in plan:
            report(Progress(stage, plan.seconds_left()))
            yield time_once(bench, bench.requests[category][index])[0]
            gc.collect(0)


def _time_steady_state(bench: Bench, request: Request) -> tuple[Generation, dict[str, Any]]:
    """Repeats a generation in which torch compiled something."""
    for _ in range(_TRIES):
        graphs = graphs_compiled()
        timed = time_once(bench, request)
        if graphs_compiled() == graphs:
            return timed
    raise bench.experiment.error(
        "torch_compile", "this adapter compiles again in every generation. Turn it off."
    )


def time_once(bench: Bench, request: Request) -> tuple[Generation, dict[str, Any]]:
    # Two copies of one model differ by up to a percent, by where their Python objects lie. New
    # copies each time, made in a new order, turn that bias into noise that the interval can see.
    shuffled = bench.scheduler.rng.sample(bench.arms, len(bench.arms))
    jobs = {arm.name: arm.copy().job(request) for arm in shuffled}
    # Copying leaves the caches cold, which costs about a millisecond. Only a brief generation
    # notices that, and can also afford to run twice.
    if bench.last_took.get(request.category, math.inf) < BRIEF_S:
        for job in jobs.values():
            job(StepCallbacks())
    runs = {arm.name: bench.engine.start(jobs[arm.name]) for arm in bench.arms}
    times, outputs = bench.scheduler.run(runs)
    lockstep = bench.scheduler.pairing == "step"
    generation = Generation(request.category, request.index, request.size, times, lockstep)
    bench.last_took[request.category] = generation.total(BASE)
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
