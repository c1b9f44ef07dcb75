"""The passes of a run in a server: prove that each adapter is on, time the arms, then load them."""

import random
from contextlib import nullcontext
from functools import partial
from statistics import fmean
from typing import Any

from adapterbench.experiment import Experiment
from adapterbench.schema.messages import Load, Note, Progress, Prompts, Report, Work
from adapterbench.stats.samples import BASE, DECODE, PREFILL, Generation
from adapterbench.worker.devices import Device
from adapterbench.worker.engines.client import patiently
from adapterbench.worker.engines.interface import Request
from adapterbench.worker.engines.servers import Reply
from adapterbench.worker.passes.deployment import Deployment, at_endpoint, in_llama_cpp
from adapterbench.worker.passes.load import measure_load
from adapterbench.worker.passes.lockstep import Scheduler
from adapterbench.worker.passes.neighbours import watching_neighbours
from adapterbench.worker.passes.proof import prove_adapters_are_on
from adapterbench.worker.passes.smoke_runs import smallest
from adapterbench.worker.passes.timing import time_rounds

# Each turn begins with an untimed step, and a GPU reaches its pace only after a few like steps.
_SHORTEST_TURN_S = 0.04


def measure_in_server(experiment: Experiment, report: Report) -> None:
    settings, ours = experiment.settings, experiment.settings.engine == "llama.cpp"
    with (in_llama_cpp if ours else at_endpoint)(experiment, report) as deployment:
        _report_work(deployment, report)
        if experiment.examples:
            report(Note("The data set has answers, but there is no answer loss in a server."))
        prove_adapters_are_on(experiment, deployment, report)
        pairing = settings.pairing if deployment.server.takes_turns else "run"
        scheduler = Scheduler(pairing, random.Random(), _SHORTEST_TURN_S)

        def once(request: Request) -> tuple[Generation, dict[str, Any]]:
            return patiently(partial(time_once, deployment, scheduler, request), report)

        def render(request: Request, reply: Reply) -> str:
            return deployment.decode(reply.tokens) if deployment.decode else reply.text

        report(Progress("warm_up"))
        for _ in range(max(settings.warmup_runs, 1)):
            once(smallest(deployment.requests))
        with watching_neighbours(Device(), report) if ours else nullcontext():
            time_rounds(experiment, deployment.requests, len(deployment.arms), once, render, report)
        measure_load(experiment, deployment, report)


def time_once(
    deployment: Deployment, scheduler: Scheduler, request: Request
) -> tuple[Generation, dict[str, Any]]:
    server, arms = deployment.server, deployment.arms
    # No arm keeps a slot, whose memory might be a little faster than another's.
    slots = dict(zip(arms, scheduler.rng.sample(range(len(arms)), len(arms)), strict=True))
    runs = {name: server.start(arms[name], request.payload, slots[name]) for name in arms}
    times, replies = scheduler.run(runs)
    for name, reply in replies.items():
        if reply.prompt_tokens != replies[BASE].prompt_tokens:
            raise server.client.error(
                f"read {reply.prompt_tokens} tokens for {name} and {replies[BASE].prompt_tokens} "
                "for the base, so their work differs. Do they have the same tokenizer?"
            )
    lockstep = scheduler.pairing == "step"
    return Generation(request.category, request.index, request.size, times, lockstep), replies


def _report_work(deployment: Deployment, report: Report) -> None:
    requests, loads = deployment.requests, {}
    report(Prompts({name: [r.prompt for r in group] for name, group in requests.items()}))
    for name, group in requests.items():
        made = group[0].payload.new_tokens
        volumes = {PREFILL: fmean(r.prompt.prompt_tokens or 0 for r in group), DECODE: made - 1}
        loads[name] = Load(made, volumes, {"max_new_tokens": made, "do_sample": False})
    report(Work("tokens", {PREFILL: (PREFILL,), DECODE: (DECODE,)}, loads))
