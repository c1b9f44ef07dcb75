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
    """The system may kill the worker for it, so the worker cannot do this itself."""
    suspects: list[str] = []

    def relay(event: Event) -> None:
        if isinstance(event, MemorySuspect):
            suspects.append(event.arm)
        report(event)

    while (failure := run(experiment, relay, verbose)) and failure.out_of_memory and suspects:
        name = suspects[-1]
        suspects.clear()
        report(SamplesDiscarded())
        report(OutOfMemory(name, why := "it ran out of memory"))
        arms = [replace(arm, skipped=why) if arm.name == name else arm for arm in experiment.arms]
        experiment = replace(experiment, study_arms=arms)
        if all(arm.skipped for arm in arms[1:]):
            return replace(failure, cause=f"{name}: {failure.cause}")
    return failure
