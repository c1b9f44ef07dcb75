"""The timing pass: warm up, then run the arms in lockstep until the stopping rule says stop."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import torch

from adapterbench.engines.transformers.passes.bench import Bench
from adapterbench.engines.transformers.passes.highwater import HighWater
from adapterbench.engines.transformers.passes.untimed import SkippedProducts
from adapterbench.schema.events import Forecast, Progress, Report
from adapterbench.stats.samples import Generation
from adapterbench.worker.timing.lockstep import Scheduler
from adapterbench.worker.timing.loop import Lineup, Outputs, time_arms
from adapterbench.worker.timing.rule import ROUNDS_FOR_AN_INTERVAL, StoppingRule
from adapterbench.worker.timing.turns import (
    AfterEachStep,
    Request,
    StepCallbacks,
    Turns,
    in_turns,
    smallest,
)

_DEFAULT_RECOMPILE_LIMIT = 8


def finish_warm_up(bench: Bench, report: Report) -> None:
    """Does the warm-up runs that are still due. A memory pass in this process counts as one."""
    if bench.scales:
        with HighWater(bench.device) as water:
            warm_up_briefly(bench, report)
        bench.history.process_peak = water.peak
        bench.history.warm_up_runs += 1
    due = max(bench.experiment.settings.warmup_runs, 1) - bench.history.warm_up_runs
    warm_up(bench, due, report)


def warm_up(bench: Bench, runs: int, report: Report) -> None:
    """Runs every arm on the first input of each category, `runs` times.

    This uses the arms' own models: what a copy prepared on first use, every later copy would redo.
    """
    for _ in range(runs):
        for group in bench.requests.values():
            report(Progress("warm_up"))
            for arm in bench.arms:
                arm.job(group[0])(StepCallbacks())


def warm_up_briefly(bench: Bench, report: Report) -> None:
    """Runs the first steps of the largest input on the base, and of the smallest on the others.

    The base's last step gives a forecast of how long a round will take.
    """
    report(Progress("warm_up"))
    base, *others = bench.arms
    shortened = bench.workload.shortened
    for arm in others:
        arm.job(shortened(smallest(bench.requests)))(StepCallbacks())
    requests = (request for group in bench.requests.values() for request in group)
    largest = max(requests, key=lambda request: request.size)
    ends = [time.perf_counter()]
    # Each shape is still computed once, which is what readies a library for it.
    with patch("torch.nn.functional.linear", SkippedProducts()):
        base.job(shortened(largest))(AfterEachStep(lambda phase: ends.append(time.perf_counter())))
    # This leaves out the prefills, and what an adapter adds.
    steps = sum(group[0].load.params.get("max_new_tokens", 1) for group in bench.requests.values())
    report(Forecast(len(bench.arms) * steps * (ends[-1] - ends[-2])))


def time_in_lockstep(bench: Bench, report: Report) -> None:
    """Times the arms until the stopping rule is met.

    A form of the adapter whose counts of work equal the base's, as a merged one's do, needs only
    a check.
    """
    names = {arm.name for arm in bench.arms}
    forms = {arm.name for arm in bench.arms if arm.spec.form_of in names}
    checked = forms.intersection(bench.history.like_the_base)
    rule = StoppingRule.of(bench.experiment, len(bench.arms), checked)
    if bench.workload.compiling_itself(smallest(bench.requests)):
        _time_as_the_library_compiles(bench, rule, report)
    else:
        time_arms(lineup_of(bench), bench.requests, rule, report)


def _time_as_the_library_compiles(bench: Bench, rule: StoppingRule, report: Report) -> None:
    """Times whole runs, for a task in which the library compiles the model unasked.

    A CUDA graph is tied to one model and cache, so no arm is copied or runs beside another.
    """

    def start(names: Sequence[str], request: Request) -> dict[str, Turns]:
        timer = bench.timer.watching_threads()
        compiled = bench.workload.compiling_itself(request)
        arms = (arm for arm in bench.arms if arm.name in names)
        return {arm.name: timer.start(arm.job(compiled or request), arm.activate) for arm in arms}

    lineup = replace(lineup_of(bench), start=start, scheduler=Scheduler("run"))
    requests = in_turns(bench.requests)
    # All arms share the code that torch compiles, and past this limit it would run them uncompiled.
    limit = _DEFAULT_RECOMPILE_LIMIT + len(bench.arms) * len(requests)
    with torch._dynamo.config.patch(recompile_limit=limit):
        for request in requests:
            report(Progress("compile"))
            lineup.run(request)
        time_arms(
            lineup, bench.requests, replace(rule, least_rounds=ROUNDS_FOR_AN_INTERVAL), report
        )


def time_once(bench: Bench, request: Request) -> tuple[Generation, Outputs]:
    return lineup_of(bench).run(request)


def lineup_of(bench: Bench) -> Lineup:
    """Returns the bench's arms as the timing loop takes them."""

    def rendered(request: Request, outputs: Outputs) -> Outputs:
        return {arm: bench.workload.render(request, output) for arm, output in outputs.items()}

    return Lineup(
        experiment=bench.experiment,
        arms=[arm.spec for arm in bench.arms],
        start=partial(_start, bench),
        scheduler=bench.scheduler,
        device=bench.device,
        allowance=bench.allowance,
        digest=rendered,
        seconds_rehearsed=lambda: bench.rehearsals.seconds,
    )


def _start(bench: Bench, names: Sequence[str], request: Request) -> dict[str, Turns]:
    """Readies a run of the request on a new copy of each of the arms named."""
    arms = [arm for arm in bench.arms if arm.name in names]
    # Two copies of one model differ by up to a percent, by where their Python objects lie. New
    # copies each time, made in a new order, turn that bias into noise that the interval can see.
    shuffled = bench.scheduler.rng.sample(arms, len(arms))
    jobs = {arm.name: arm.copy().job(request) for arm in shuffled}
    bench.rehearsals.run_where_needed(jobs, request, bench.timer)
    timer = bench.timer.watching_threads()
    runs = {arm.name: timer.start(jobs[arm.name], arm.activate) for arm in arms}
    bench.rehearsals.last_run[request.category] = runs[arms[0].name].steps
    return runs
