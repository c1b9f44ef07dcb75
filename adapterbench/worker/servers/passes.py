"""The passes of a run in a server: prove that each adapter is on, time the arms, then load them."""

from collections.abc import Sequence
from functools import partial
from statistics import fmean

from adapterbench.experiment import Experiment
from adapterbench.schema.messages import Load, Progress, Prompts, Report, Work
from adapterbench.stats.samples import BASE, DECODE, PREFILL
from adapterbench.worker.devices import Device
from adapterbench.worker.servers.answers import ask_all
from adapterbench.worker.servers.interface import Deployment, Reply
from adapterbench.worker.servers.load import measure_load
from adapterbench.worker.servers.proof import prove_adapters_are_on
from adapterbench.worker.timing.lockstep import Scheduler
from adapterbench.worker.timing.loop import Lineup, retry_while_busy, time_arms
from adapterbench.worker.timing.plan import StoppingRule
from adapterbench.worker.timing.turns import Request, Turns, smallest

# Each turn begins with an untimed step, and a GPU reaches its pace only after a few like steps.
SHORTEST_TURN_S = 0.04


def measure_in_server(experiment: Experiment, deployment: Deployment, report: Report) -> None:
    _report_work(deployment, report)
    prove_adapters_are_on(experiment, deployment, report)
    lineup = _lineup(experiment, deployment)
    report(Progress("warm_up"))
    for _ in range(max(experiment.settings.warmup_runs, 1)):
        retry_while_busy(partial(lineup.run, smallest(deployment.requests)), report)
    time_arms(lineup, deployment.requests, StoppingRule.of(experiment, len(lineup.arms)), report)
    if questions := deployment.questions:
        report(ask_all(deployment.server, deployment.arms, questions, deployment.decode, report))
    measure_load(experiment, deployment, lineup.device, report)


def _lineup(experiment: Experiment, deployment: Deployment) -> Lineup:
    server, adapters = deployment.server, deployment.arms
    pairing = experiment.settings.pairing if server.takes_turns else "run"
    scheduler = Scheduler(pairing, shortest_turn=SHORTEST_TURN_S)

    def start(names: Sequence[str], request: Request) -> dict[str, Turns]:
        # No arm keeps a slot, whose memory might be a little faster than another's.
        slots = scheduler.rng.sample(range(len(names)), len(names))
        return {
            name: server.start(adapters[name], request.payload, slot)
            for name, slot in zip(names, slots, strict=True)
        }

    def texts(request: Request, replies: dict[str, Reply]) -> dict[str, str]:
        for name, reply in replies.items():
            if reply.prompt_tokens != replies[BASE].prompt_tokens:
                raise server.client.error(
                    f"read {reply.prompt_tokens} tokens for {name} and "
                    f"{replies[BASE].prompt_tokens} for the base, so their work differs. Do they "
                    "have the same tokenizer?"
                )
        decode = deployment.decode
        return {name: decode(r.tokens) if decode else r.text for name, r in replies.items()}

    arms = [arm for arm in experiment.arms if arm.name in adapters]
    device = None if experiment.engine.remote else Device()
    return Lineup(experiment, arms, start, scheduler, device, times_each_step=False, digest=texts)


def _report_work(deployment: Deployment, report: Report) -> None:
    requests, loads = deployment.requests, {}
    report(Prompts({name: [r.prompt for r in group] for name, group in requests.items()}))
    for name, group in requests.items():
        made = group[0].payload.new_tokens
        volumes = {PREFILL: fmean(r.prompt.prompt_tokens or 0 for r in group), DECODE: made - 1}
        loads[name] = Load(made, volumes, {"max_new_tokens": made, "do_sample": False})
    report(Work("tokens", {PREFILL: (PREFILL,), DECODE: (DECODE,)}, loads))
