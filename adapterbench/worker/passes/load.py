"""The load pass. Arms cannot share a moment under load, so they take turns in blocks."""

import itertools
import math
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

from adapterbench.experiment import Experiment
from adapterbench.schema.messages import Block, LoadTimed, Note, Progress, Report
from adapterbench.worker.engines.client import patiently
from adapterbench.worker.engines.servers import Adapter, Completion, Server
from adapterbench.worker.passes.deployment import Deployment
from adapterbench.worker.workloads.interface import in_turns

MIXED = "mixed"
_LEAST_ROUNDS = 3
# A client's second request meets a server that is busy already, as most do in service.
_REQUESTS_PER_CLIENT = 2


def measure_load(
    experiment: Experiment,
    deployment: Deployment,
    report: Report,
    clock: Callable[[], float] = time.perf_counter,
) -> None:
    settings, server = experiment.settings, deployment.server
    if not (levels := settings.concurrency):
        return
    arms = {name: [adapter] for name, adapter in deployment.arms.items()}
    if len(deployment.mixed) > 1:
        arms[MIXED if MIXED not in arms else f"{MIXED} load"] = deployment.mixed
    elif settings.engine == "endpoint":
        report(Note("There is no mixed load. For one, give --adapter-name several times."))
    prompts = itertools.cycle(request.payload for request in in_turns(deployment.requests))
    share = (settings.time_budget_s or math.inf) / len(levels)
    for done, clients in enumerate(levels):
        with ThreadPoolExecutor(clients) as pool:
            # Opens the connections, and shows the server a batch of this size.
            brief = [Completion(next(prompts).prompt[:1], 2)] * clients
            patiently(partial(_round, server, pool, arms, brief, clock), report)
            started = clock()
            for number in range(max(settings.num_inference_runs, _LEAST_ROUNDS)):
                spent = clock() - started
                if number >= _LEAST_ROUNDS and spent >= share:
                    break
                left = max(share - spent, 0) + share * (len(levels) - done - 1)
                report(Progress("load", left if math.isfinite(left) else None))
                batch = list(itertools.islice(prompts, clients * _REQUESTS_PER_CLIENT))
                blocks = patiently(partial(_round, server, pool, arms, batch, clock), report)
                report(LoadTimed(clients, blocks))


def _round(
    server: Server,
    pool: ThreadPoolExecutor,
    arms: dict[str, list[Adapter]],
    batch: Sequence[Completion],
    clock: Callable[[], float],
) -> dict[str, Block]:
    blocks = {}
    for name in random.SystemRandom().sample(list(arms), len(arms)):
        adapters, started = arms[name], clock()
        pairs = zip(itertools.cycle(adapters), batch)
        jobs = [pool.submit(server.complete, *pair) for pair in pairs]
        # If one is turned away, the others must still end before the round starts again.
        wait(jobs)
        seconds = clock() - started
        in_use = len({adapter for adapter in adapters[: len(batch)] if adapter is not None})
        blocks[name] = Block(in_use, seconds, [job.result().times for job in jobs])
    return {name: blocks[name] for name in arms}
