"""The timing pass: warm up, then run the arms in lockstep until the sampling plan says stop."""

import gc
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from adapterbench.schema.messages import GenerationTimed, Progress, Report, Stopped
from adapterbench.stats.samples import BASE, Generation
from adapterbench.worker.arms.sharing import shared_copy
from adapterbench.worker.passes.bench import Bench
from adapterbench.worker.passes.compilation import graphs_compiled
from adapterbench.worker.passes.neighbours import watching_neighbours
from adapterbench.worker.passes.sampling import SamplingPlan
from adapterbench.worker.workloads.interface import Request, StepCallbacks

BRIEF_S = 0.15
_TRIES = 3


def warm_up(bench: Bench, runs: int, report: Report) -> None:
    for _ in range(runs):
        for group in bench.requests.values():
            report(Progress("warm_up"))
            time_once(bench, group[0])


def time_in_lockstep(bench: Bench, plan: SamplingPlan, report: Report) -> None:
    seen = set()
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
    settings = bench.workload.experiment.settings
    settings = settings.model_copy(update={"precision_pct": None})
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
    raise bench.workload.experiment.error(
        "torch_compile", "this adapter compiles again in every generation. Turn it off."
    )


def time_once(bench: Bench, request: Request) -> tuple[Generation, dict[str, Any]]:
    # Two copies of one model differ by up to a percent, by where their Python objects lie. New
    # copies each time, made in a new order, turn that bias into noise that the interval can see.
    shuffled = bench.scheduler.rng.sample(bench.arms, len(bench.arms))
    copies = {arm.name: shared_copy(arm.model) for arm in shuffled}
    jobs = {arm.name: partial(arm.run, copies[arm.name], request) for arm in bench.arms}
    # Copying leaves the caches cold, which costs about a millisecond. Only a brief generation
    # notices that, and can also afford to run twice.
    if bench.last_took.get(request.category, math.inf) < BRIEF_S:
        for arm in shuffled:
            jobs[arm.name](StepCallbacks())
    times, outputs = bench.scheduler.run(jobs)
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
