"""The passes of a run in a server, in their order.

They prove that each adapter is on and is applied rightly, time the arms, score their answers, time
what enabling LoRA costs the base, and then time the arms under load.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from statistics import fmean

from adapterbench.engines.servers.answers import ask_all
from adapterbench.engines.servers.interface import Deployment, Reply, Route, Server
from adapterbench.engines.servers.load import measure_load, routes_under_load
from adapterbench.engines.servers.proof import prove_adapters_are_on
from adapterbench.engines.servers.rates import measure_rates
from adapterbench.engines.servers.verification import verify_arms
from adapterbench.errors import ServerError, TooBusy
from adapterbench.experiment.arms import LORA_OFF, LORA_OFF_AGAIN, ArmSpec
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.events import (
    ENABLING,
    Load,
    Note,
    Progress,
    Prompts,
    Report,
    SamplesDiscarded,
    Work,
)
from adapterbench.stats.samples import BASE, DECODE, PREFILL
from adapterbench.worker.timing.lockstep import Scheduler
from adapterbench.worker.timing.loop import Lineup, retry_while_busy, time_arms
from adapterbench.worker.timing.rule import StoppingRule
from adapterbench.worker.timing.turns import Request, Turns, in_turns, smallest

# Each turn begins with an untimed step, and a GPU reaches its pace only after a few like steps.
SHORTEST_TURN_S = 0.04
# The share of the time budget for timing the base with LoRA on and off.
_ENABLING_SHARE = 0.5


def measure_in_server(experiment: Experiment, deployment: Deployment, report: Report) -> None:
    _report_work(deployment, report)
    prove_adapters_are_on(experiment, deployment, report)
    verify_arms(experiment, deployment, report)
    if experiment.scoring.answers_only:
        _report_answers(experiment, deployment, report)
        return
    routes = deployment.routes()
    arms = [arm for arm in experiment.arms if arm.name in routes]
    lineup = _warmed_up(_lineup(experiment, deployment, arms, routes), deployment, report)
    time_arms(lineup, deployment.requests, StoppingRule.of(experiment, len(arms)), report)
    _report_answers(experiment, deployment, report)
    with deployment.without_lora() as lora_off:
        if lora_off and not _time_enabling(experiment, deployment, lora_off, report):
            lora_off = ()
        routes = routes_under_load(deployment, lora_off)
        prompts = [request.payload for request in in_turns(deployment.requests)]
        measure_load(experiment, routes, prompts, lineup.device, report)
        measure_rates(experiment, routes, prompts, lineup.device, report)


@contextmanager
def servers_without_lora(
    experiment: Experiment,
    serve: Callable[[], AbstractContextManager[Server]],
    has_room: Callable[[int], bool],
    report: Report,
) -> Iterator[list[Server]]:
    """Starts two servers with LoRA off, or as many as fit in memory. The second is a control.

    `has_room` says whether one more fits, given how many of them run already.
    """
    servers: list[Server] = []
    with ExitStack() as stack:
        is_wanted = experiment.settings.lora_off and experiment.command == "run"
        while is_wanted and len(servers) < 2:
            report(Progress("start_server"))
            try:
                if not has_room(len(servers)):
                    raise ServerError("there is no memory for another server.")
                servers.append(stack.enter_context(serve()))
            except ServerError as error:
                lacks = "has no control" if servers else "could not be measured"
                report(Note(f"The cost of enabling LoRA {lacks}: {error}"))
                break
        yield servers


def _report_answers(experiment: Experiment, deployment: Deployment, report: Report) -> None:
    if questions := deployment.questions:
        for event in ask_all(experiment, deployment.server, deployment.arms, questions, report):
            report(event)


def _time_enabling(
    experiment: Experiment, deployment: Deployment, lora_off: Sequence[Server], report: Report
) -> bool:
    """Times the base with LoRA on and with LoRA off, and returns whether that worked.

    If the run started the servers itself, a failure only gives a warning, and the other figures
    stand. With servers that the user named, it raises.
    """
    servers = dict(zip((LORA_OFF, LORA_OFF_AGAIN), lora_off, strict=False))
    routes = {name: Route(each) for name, each in (servers | {BASE: deployment.server}).items()}
    lineup = _lineup(experiment, deployment, list(map(ArmSpec, routes)), routes)
    rule = replace(StoppingRule.in_share_of(experiment, _ENABLING_SHARE), least_rounds=2)
    try:
        time_arms(
            _warmed_up(lineup, deployment, report), deployment.requests, rule, report, ENABLING
        )
    except (ServerError, TooBusy) as error:
        if deployment.lora_off_was_named:
            raise
        report(SamplesDiscarded(ENABLING))
        report(Note(f"The cost of enabling LoRA could not be measured: {error}"))
        return False
    return True


def _warmed_up(lineup: Lineup, deployment: Deployment, report: Report) -> Lineup:
    report(Progress("warm_up"))
    for _ in range(max(lineup.experiment.settings.warmup_runs, 1)):
        retry_while_busy(partial(lineup.run, smallest(deployment.requests)), report)
    return lineup


def _lineup(
    experiment: Experiment,
    deployment: Deployment,
    arms: Sequence[ArmSpec],
    routes: Mapping[str, Route],
) -> Lineup:
    server = deployment.server
    pairing = experiment.settings.pairing if server.takes_turns else "run"
    scheduler = Scheduler(pairing, shortest_turn=SHORTEST_TURN_S)

    def start(names: Sequence[str], request: Request) -> dict[str, Turns]:
        runs = {}
        slots = defaultdict[Server, Iterator[int]](count)
        # No arm keeps a slot, whose memory might be a little faster than another's.
        for name in scheduler.rng.sample(names, len(names)):
            route = routes[name]
            [adapter] = route.adapters
            runs[name] = route.server.start(adapter, request.payload, next(slots[route.server]))
        return {name: runs[name] for name in names}

    def texts(request: Request, replies: dict[str, Reply]) -> dict[str, str]:
        """Checks that all arms read equally many prompt tokens, and returns each arm's text."""
        reference = arms[0].name
        expected = replies[reference].prompt_tokens
        for name, reply in replies.items():
            if reply.prompt_tokens != expected:
                raise server.client.error(
                    f"read {reply.prompt_tokens} tokens for {name} and "
                    f"{expected} for {reference}, so their work differs. Do they "
                    "have the same tokenizer?"
                )
        decode = deployment.decode
        return {name: decode(r.tokens) if decode else r.text for name, r in replies.items()}

    return Lineup(
        experiment, arms, start, scheduler, deployment.device, times_each_step=False, digest=texts
    )


def _report_work(deployment: Deployment, report: Report) -> None:
    """Reports the prompts, and the tokens that a request of each category reads and makes."""
    requests = deployment.requests
    loads = {}
    report(Prompts({name: [r.prompt for r in group] for name, group in requests.items()}))
    for name, group in requests.items():
        new_tokens = group[0].payload.new_tokens
        volumes = {
            PREFILL: fmean(r.prompt.prompt_tokens or 0 for r in group),
            DECODE: new_tokens - 1,
        }
        loads[name] = Load(
            delivers=new_tokens,
            volumes=volumes,
            params={"max_new_tokens": new_tokens, "do_sample": False},
        )
    report(Work(unit="tokens", stages={PREFILL: (PREFILL,), DECODE: (DECODE,)}, by_category=loads))
