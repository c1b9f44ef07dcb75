"""Runs experiments in a worker process, and saves their results however that ends.

Start at `run_members` below. A run's members are the experiments that share its worker and its
base, and a lone experiment is a group of one (`groups.py`). The run locks the device (`lock.py`),
has a worker run a job (`supervisor.py`), and keeps the events that it reports (`record.py`). From
those, `assemble.py` builds each member's result, and `saving.py` stores it.

For many experiments, `selection.py` loads them, and `suite.py` runs them here or on a Dask cluster
(`cluster.py`, `remote.py`).
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from adapterbench.answers.grading import grading
from adapterbench.experiment.engine import engine_of
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.idle import idle_on_the_command_line
from adapterbench.experiment.training import idle_in_inference
from adapterbench.runner.groups import joined, needs_a_run_alone
from adapterbench.runner.lock import device_lock
from adapterbench.runner.record import Analyse, Record
from adapterbench.runner.saving import Outcome, save_result
from adapterbench.runner.signals import Cancellation
from adapterbench.runner.supervisor import supervise
from adapterbench.schema.events import (
    Event,
    Failure,
    Finished,
    MemorySuspect,
    Note,
    OutOfMemory,
    Progress,
    Report,
    SamplesDiscarded,
)
from adapterbench.schema.result import BenchmarkStatus

Conduct = Callable[[Experiment, Report, bool], Failure | None]
"""A function that replaces the job: it runs several workers, under one lock and for one result."""


# These commands' results change only when one of their parts, which are whole runs, has ended.
_IN_PARTS = ("versions", "bisect")


def run_experiment(
    experiment: Experiment,
    progress: Report = lambda event: None,
    verbose: bool = False,
    job: str | Conduct | None = None,
    analyse: Analyse | None = None,
    save: bool = True,
) -> Outcome:
    """Runs one experiment. If `job` is given, the worker runs it in place of the engine's job."""
    return run_members([experiment], progress, verbose, job, analyse, save)[experiment.name]


def run_members(
    members: Sequence[Experiment],
    progress: Report,
    verbose: bool,
    job: str | Conduct | None = None,
    analyse: Analyse | None = None,
    save: bool = True,
) -> dict[str, Outcome]:
    """Runs a group of experiments, and returns their outcomes by name.

    A member that the group left unmeasured has no outcome, and should be run alone.
    """
    with Cancellation() as cancellation:
        record = Record(members, analyse, in_parts=members[0].command in _IN_PARTS)

        def report(event: Event) -> None:
            record.add(event)
            progress(event)

        failure = None
        status = None
        has_begun = False
        lock = device_lock(record.whole.settings.device, record.whole.name, report)
        try:
            with cancellation.allowed(), lock:
                has_begun = True
                if save:
                    record.begin_mirroring()
                failure = conduct(members, job, report, verbose)
        except KeyboardInterrupt:
            if not has_begun:
                # It was still waiting for another run, so there is nothing to save.
                raise
            status = BenchmarkStatus.CANCELLED
            failure = Failure(f"stopped by {cancellation.signal or 'SIGINT'}")
        except OSError as error:
            failure = Failure(f"{type(error).__name__}: {error}")
        # Running each member alone would not help after a cancellation, or on a busy machine.
        affects_all = status is BenchmarkStatus.CANCELLED or (failure and failure.too_busy)
        may_retry = len(members) > 1 and not affects_all
        if may_retry and failure:
            progress(
                Finished(f"A group of {len(members)} failed, so each runs alone: {failure.cause}")
            )
        outcomes = {}
        for member in members:
            if may_retry and (failure or needs_a_run_alone(record.view(member))):
                record.end_mirroring(member)
                continue
            result = record.result(member, failure, status)
            outcome = save_result(result, member) if save else Outcome(result, path=None)
            outcomes[member.name] = outcome
            if outcome.path:
                record.end_mirroring(member)
    if cancellation.signal and not outcomes:
        raise KeyboardInterrupt
    interrupted = status is BenchmarkStatus.CANCELLED or cancellation.signal is not None
    bad_input = bool(failure and failure.bad_input)
    return {
        name: replace(outcome, bad_input=bad_input, interrupted=interrupted)
        for name, outcome in outcomes.items()
    }


def conduct(
    members: Sequence[Experiment], job: str | Conduct | None, report: Report, verbose: bool
) -> Failure | None:
    """Reports the members' warnings and runs the job. The caller must hold the device lock."""
    whole = joined(members)
    for member in members:
        warnings = [*member.warnings, *idle_in_inference(member)]
        if member.command == "run":
            warnings += idle_on_the_command_line(member, ["adapter_counts"])
        for warning in warnings:
            report(Note(warning, member.name if whole.members else None))
    report(Progress("start"))
    report = grading(whole, report)
    if callable(job):
        return job(whole, report, verbose)
    worker = partial(run_worker, job or engine_of(whole).job)
    if whole.trains:
        return dropping_what_does_not_fit(worker, whole, report, verbose)
    return worker(whole, report, verbose)


def run_worker(job: str, experiment: Experiment, report: Report, verbose: bool) -> Failure | None:
    """Runs `job`, a "module:function", in one worker, within the experiment's timeout."""
    return supervise(job, experiment, report, verbose, timeout_of(experiment))


def timeout_of(experiment: Experiment) -> float | None:
    """Returns the seconds that a worker may take, which grow with the arms of a study."""
    timeout = experiment.settings.timeout_s
    return timeout * experiment.budget_factor(len(experiment.arms)) if timeout else None


def dropping_what_does_not_fit(
    run: Callable[[Experiment, Report, bool], Failure | None],
    experiment: Experiment,
    report: Report,
    verbose: bool,
) -> Failure | None:
    """Calls `run`, and calls it again without any arm that ran out of memory.

    The worker cannot do this itself, since the system may kill it when memory runs out.
    """
    suspects: list[str] = []

    def relay(event: Event) -> None:
        if isinstance(event, MemorySuspect):
            suspects.append(event.arm)
        report(event)

    while True:
        failure = run(experiment, relay, verbose)
        if not (failure and failure.out_of_memory and suspects):
            return failure
        name = suspects[-1]
        suspects.clear()
        report(SamplesDiscarded())
        why = "it ran out of memory"
        report(OutOfMemory(name, why))
        arms = [replace(arm, skipped=why) if arm.name == name else arm for arm in experiment.arms]
        experiment = replace(experiment, study_arms=arms)
        if all(arm.skipped for arm in arms[1:]):
            return replace(failure, cause=f"{name}: {failure.cause}")
