"""Requests at each rate, from the lowest up. The arms take turns in blocks of one schedule."""

from collections.abc import Mapping, Sequence
from contextlib import closing

from adapterbench.engines.servers.interface import Completion, Route
from adapterbench.engines.servers.overload import require_within_reach
from adapterbench.engines.servers.schedule import Schedule
from adapterbench.engines.servers.traffic import NoFigure, RequestFailed, Sender, Traffic
from adapterbench.errors import ServerError
from adapterbench.experiment.arms import ArmSpec
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.events import TRAFFIC, LoadBlock, RateEnded, Report
from adapterbench.worker.devices import Device
from adapterbench.worker.timing.goals import Runs
from adapterbench.worker.timing.loop import Lineup, time_arms
from adapterbench.worker.timing.rule import StoppingRule
from adapterbench.worker.timing.turns import Request


def measure_rates(
    experiment: Experiment,
    arms: Mapping[str, Route],
    prompts: Sequence[Completion],
    device: Device | None,
    report: Report,
) -> None:
    settings = experiment.settings
    with closing(Sender()) as sender:
        for rate in settings.request_rate or ():
            schedule = Schedule(
                rate=rate,
                seconds=settings.traffic_s,
                prompts=prompts,
                skew=settings.popularity_skew,
                seed=settings.seed,
            )
            arms = _at_rate(experiment, arms, schedule, sender, device, report)
            if not arms:
                break


def _at_rate(
    experiment: Experiment,
    arms: Mapping[str, Route],
    schedule: Schedule,
    sender: Sender,
    device: Device | None,
    report: Report,
) -> dict[str, Route]:
    """Times the arms at one rate, and returns those that lasted to its end.

    An arm's output for a block is its `LoadBlock`, or None once the arm has dropped out.
    """
    running = {name: Traffic(schedule, route, sender) for name, route in arms.items()}

    def block(name: str, request: Request) -> tuple[dict[str, float], LoadBlock | None]:
        started = sender.now()
        found = None
        try:
            if name in running and request.index == 0:
                require_within_reach(schedule, arms[name], sender)
            if name in running:
                found = running[name].block(request.index)
        except NoFigure as end:
            is_lowest_rate = schedule.rate == min(experiment.settings.request_rate or ())
            if is_lowest_rate and isinstance(end, RequestFailed):
                raise ServerError(f"{name} failed at the lowest rate. {end}") from None
            del running[name]
            ended = RateEnded(
                request_rate=schedule.rate,
                arm=name,
                adapters=arms[name].adapter_count,
                cause=str(end),
                capacity=end.capacity,
            )
            report(ended)
        return {"block": sender.now() - started}, found

    category = str(schedule.rate)
    blocks = [
        Request(category, index=number, size=1, payload=None) for number in range(schedule.blocks)
    ]
    lineup = Lineup.in_blocks(experiment, list(map(ArmSpec, arms)), block, device)
    time_arms(lineup, {category: blocks}, StoppingRule(Runs(1)), report, TRAFFIC)
    return {name: arms[name] for name in running}
