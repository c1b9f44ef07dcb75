"""A number of clients at once. Arms cannot share a moment under load, so they run in blocks."""

import itertools
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from adapterbench.engines.servers.interface import Completion, Deployment, Route, Server
from adapterbench.experiment.arms import LORA_OFF, ArmSpec
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.events import LOAD, LoadBlock, Report
from adapterbench.worker.devices import Device
from adapterbench.worker.timing.lockstep import Scheduler
from adapterbench.worker.timing.loop import Lineup, retry_while_busy, time_arms
from adapterbench.worker.timing.rule import ROUNDS_FOR_AN_INTERVAL, StoppingRule
from adapterbench.worker.timing.turns import OneTurn, Request, Turns, in_turns

MIXED = "mixed"
# A client's second request meets a server that is busy already, as most do in service.
_REQUESTS_PER_CLIENT = 2


def routes_under_load(deployment: Deployment, lora_off: Sequence[Server]) -> dict[str, Route]:
    """Returns a route for each arm, and for the mix of adapters and LoRA off where they exist."""
    server = deployment.server
    routes = deployment.routes()
    if len(deployment.mixed) > 1:
        # An arm may itself be called "mixed".
        mixed_name = f"{MIXED} load" if MIXED in routes else MIXED
        routes[mixed_name] = Route(server, deployment.mixed)
    if lora_off:
        routes[LORA_OFF] = Route(lora_off[0])
    return routes


def measure_load(
    experiment: Experiment,
    arms: Mapping[str, Route],
    completions: Sequence[Completion],
    device: Device | None,
    report: Report,
) -> None:
    """Times the arms under each number of concurrent clients that the settings name.

    Each number of clients is a category, and the output of an arm is its `LoadBlock`.
    """
    if not (levels := experiment.settings.concurrency):
        return
    prompts = itertools.cycle(completions)
    with ExitStack() as stack:
        pools = {clients: stack.enter_context(ThreadPoolExecutor(clients)) for clients in levels}

        def start(names: Sequence[str], request: Request) -> dict[str, Turns]:
            clients = request.size
            batch = request.payload
            if not batch:
                batch = list(itertools.islice(prompts, clients * _REQUESTS_PER_CLIENT))
            send = partial(_send, pools[clients], batch)
            return {name: OneTurn(partial(send, arms[name])) for name in names}

        lineup = Lineup(experiment, list(map(ArmSpec, arms)), start, Scheduler("run"), device)
        requests = {
            str(clients): [Request(str(clients), index=0, size=clients, payload=None)]
            for clients in levels
        }
        for request in in_turns(requests):
            # This warm-up opens the connections, and shows the server a batch of this size.
            brief = [Completion(next(prompts).prompt[:1], new_tokens=2)] * request.size
            retry_while_busy(partial(lineup.run, replace(request, payload=brief)), report)
        rule = replace(StoppingRule.in_share_of(experiment, 1), least_rounds=ROUNDS_FOR_AN_INTERVAL)
        time_arms(lineup, requests, rule, report, LOAD)


def _send(
    pool: ThreadPoolExecutor, batch: Sequence[Completion], route: Route
) -> tuple[dict[str, float], LoadBlock]:
    """Sends the batch through the pool's clients, and returns its time and its `LoadBlock`."""
    server, adapters = route.server, route.adapters
    started = time.perf_counter()
    jobs = [pool.submit(server.complete, *pair) for pair in zip(itertools.cycle(adapters), batch)]
    # If one is turned away, the others must still end before the round starts again.
    wait(jobs)
    seconds = time.perf_counter() - started
    in_use = len({adapter for adapter in adapters[: len(batch)] if adapter is not None})
    times = [job.result().times for job in jobs]
    return {"block": seconds}, LoadBlock(adapters=in_use, seconds=seconds, requests=times)
