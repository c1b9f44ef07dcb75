"""Where one arm runs out of memory in training, runs the others again without it."""

from collections.abc import Callable
from dataclasses import replace

from adapterbench.experiment import Experiment
from adapterbench.schema.messages import (
    Event,
    Failure,
    MemorySuspect,
    OutOfMemory,
    Report,
    SamplesDiscarded,
)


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
