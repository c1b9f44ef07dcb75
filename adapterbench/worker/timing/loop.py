"""The one measuring loop. It takes arms, requests and a stopping rule, and reports `Timed`.

Progress, pauses, retries and the watch for other load are here, so they hold for every command.
"""

import gc
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

from adapterbench.errors import Busy, ServerError, TooBusy
from adapterbench.experiment.arms import ArmSpec
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.events import (
    TIMING,
    Event,
    Note,
    Progress,
    Report,
    SamplesDiscarded,
    Stopped,
    Timed,
)
from adapterbench.stats.disturbance import is_too_disturbed, undisturbed_share
from adapterbench.stats.estimate import ASSUMED, Allowance
from adapterbench.stats.samples import Generation
from adapterbench.worker.devices import Device
from adapterbench.worker.process import (
    collector_paused,
    graphs_compiled,
    resumptions,
    settle_allocator,
)
from adapterbench.worker.timing.evidence import watching_neighbours
from adapterbench.worker.timing.lockstep import Scheduler
from adapterbench.worker.timing.plan import Plan
from adapterbench.worker.timing.rule import StoppingRule
from adapterbench.worker.timing.turns import OneTurn, Request, Requests, Turns

Outputs = dict[str, Any]
BlockJob = Callable[[str, Request], tuple[Mapping[str, float], Any]]
"""Takes an arm's name and a request, and returns its seconds by phase and its output."""
_Result = TypeVar("_Result")

_COMPILING_TRIES = 3
_BUSY_TRIES = 5
# If the parent takes longer than this to reply, the run counts as paused.
_PAUSE_S = 2.0


@dataclass(frozen=True)
class Lineup:
    """The arms that are timed together. The first is the reference."""

    experiment: Experiment
    arms: Sequence[ArmSpec]
    start: Callable[[Sequence[str], Request], Mapping[str, Turns]]
    """Readies a run of the request for each of the arms named."""
    scheduler: Scheduler
    device: Device | None = None
    """Where the work is done, if that is this machine."""
    allowance: Allowance = ASSUMED
    """The scatter between runs on this machine."""
    times_each_step: bool = True
    """False where the steps of a turn share one time, and so say little about the noise."""
    digest: Callable[[Request, Outputs], Outputs] = lambda request, outputs: outputs
    """Turns the arms' outputs into what is reported of them."""
    seconds_rehearsed: Callable[[], float] = lambda: 0.0
    """Returns the time that `start` has spent on untimed runs so far."""

    @classmethod
    def in_blocks(
        cls, experiment: Experiment, arms: Sequence[ArmSpec], job: BlockJob, device: Device | None
    ) -> Self:
        """Returns a lineup for work that cannot pause, in which arms take turns at whole jobs."""

        def start(names: Sequence[str], request: Request) -> dict[str, Turns]:
            return {name: OneTurn(partial(job, name, request)) for name in names}

        return cls(experiment, arms, start, scheduler=Scheduler(pairing="run"), device=device)

    def run(self, request: Request, names: Sequence[str] = ()) -> tuple[Generation, Outputs]:
        """Runs the request once in each of the arms named, or in all if none is named."""
        runs = self.start(names or [arm.name for arm in self.arms], request)
        times, outputs = self.scheduler.run(runs)
        generation = Generation(
            category=request.category,
            prompt=request.index,
            size=request.size,
            times=times,
            lockstep=self.scheduler.pairing == "step" and self.times_each_step,
            allowance=self.allowance,
            waits={
                phase: {name: run.waits[phase] for name, run in runs.items()}
                for phase in times
                if all(phase in run.waits for run in runs.values())
            },
        )
        return generation, outputs


def time_arms(
    lineup: Lineup, requests: Requests, rule: StoppingRule, report: Report, purpose: str = TIMING
) -> list[Timed]:
    """Times the arms until the rule says stop, and returns the events that it reported.

    The `purpose` tags the events, and names the stage on the screen.
    """
    plan = Plan(rule, lineup.arms, {category: len(group) for category, group in requests.items()})
    pauses = _Pauses(report)
    settle_allocator()
    watching = watching_neighbours(lineup.device, report) if lineup.device else nullcontext()
    with watching, collector_paused():
        for due in plan:
            stage = "making_up" if plan.is_making_up else purpose
            pauses.report(Progress(stage, plan.seconds_left()))
            request = requests[due.category][due.input]
            started = pauses.clock()
            rehearsed_before = lineup.seconds_rehearsed()
            generation, outputs = _run_in_steady_state(lineup, request, due.arms, pauses)
            timed = Timed(generation, lineup.digest(request, outputs), purpose)
            pauses.report(timed)
            gc.collect(0)
            rehearsing = lineup.seconds_rehearsed() - rehearsed_before
            seconds = max(pauses.clock() - started - rehearsing, 0)
            plan.record(timed, seconds, rehearsing)
    if pauses.seconds:
        report(
            Note(f"The run was paused for {pauses.seconds:.0f} s. That is in no time or budget.")
        )
    _require_enough([event.generation for event in plan.timed], purpose, report)
    for member, reason in plan.stopped_by().items():
        report(Stopped(reason, purpose, member))
    return plan.timed


def _require_enough(generations: Sequence[Generation], purpose: str, report: Report) -> None:
    """Discards the samples and raises `TooBusy` if too many of an arm's slices were disturbed."""
    reference = generations[0].arms[0]
    if any(is_too_disturbed(generations, arm, reference) for arm in generations[0].arms):
        disturbed = 1 - (undisturbed_share(generations) or 0)
        seconds = sum(g.total(arm) for g in generations for arm in g.arms)
        report(SamplesDiscarded(purpose))
        raise TooBusy(
            f"the machine was too busy to give a figure: in {seconds:.0f} s of timing, other work "
            f"disturbed {disturbed:.0%} of the slices. Stop that work, or leave it a core with a "
            "lower num_threads. In a container, keep num_threads within its CPU quota."
        )


def retry_while_busy(attempt: Callable[[], _Result], report: Report) -> _Result:
    """Repeats the whole attempt while a server is busy, so that no retried request is timed."""
    tries = 0
    while True:
        try:
            return attempt()
        except Busy as busy:
            tries += 1
            if tries == _BUSY_TRIES:
                raise ServerError(f"{busy} It did so {tries} times in a row.") from None
            report(Note("The server turned requests away. Their rounds were run again, whole."))
            time.sleep(busy.wait)


class _Pauses:
    """Counts the time in which the run stood still, as after Ctrl-Z. That spends no budget."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self.seconds = 0.0

    def clock(self) -> float:
        """Returns the time on a clock that stands still during pauses."""
        return time.perf_counter() - self.seconds

    def report(self, event: Event) -> None:
        """Reports an event, and counts a long wait for the reply as a pause.

        Ctrl-Z stops only the parent, and the worker then waits here for its reply.
        """
        started = time.perf_counter()
        self._report(event)
        waited = time.perf_counter() - started
        if waited > _PAUSE_S:
            self.seconds += waited


def _run_in_steady_state(
    lineup: Lineup, request: Request, names: Sequence[str], pauses: _Pauses
) -> tuple[Generation, Outputs]:
    """Runs a generation, and repeats it if torch compiled in it or this process was stopped."""
    tries = 0
    while tries < _COMPILING_TRIES:
        graphs = graphs_compiled()
        resumed = len(resumptions)
        started = time.perf_counter()
        found = retry_while_busy(partial(lineup.run, request, names), pauses.report)
        if len(resumptions) > resumed:
            pauses.seconds += time.perf_counter() - started
        elif graphs_compiled() == graphs:
            return found
        else:
            tries += 1
    raise lineup.experiment.error(
        "torch_compile", "this adapter compiles again in every generation. Turn it off."
    )
