"""Runs many experiments, here or on a cluster, and skips those that are done."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from adapterbench.experiment import Experiment
from adapterbench.runner import MEASURE, Outcome, run_experiment
from adapterbench.runner.cache import Cache, Choice, Machine, describe_machine
from adapterbench.schema.messages import Report


class Executor(Protocol):
    def machines(self, choice: Choice) -> Iterable[Machine]: ...

    def run(self, experiments: Sequence[Experiment]) -> Iterator[Outcome]:
        """Each outcome once its result is saved, in any order."""


@dataclass(frozen=True)
class LocalExecutor:
    watch: Callable[[Experiment], AbstractContextManager[Report]]
    verbose: bool = False
    job: str = MEASURE

    def machines(self, choice: Choice) -> Iterable[Machine]:
        return describe_machine(choice)

    def run(self, experiments: Sequence[Experiment]) -> Iterator[Outcome]:
        for experiment in experiments:
            with self.watch(experiment) as progress:
                outcome = run_experiment(experiment, progress, self.verbose, self.job)
            yield outcome
            if outcome.interrupted:
                return


def run_suite(
    experiments: Sequence[Experiment], executor: Executor, force: bool
) -> Iterator[Outcome]:
    cache, due = Cache(executor.machines), []
    for experiment in experiments:
        if not force and (outcome := cache.find(experiment)):
            yield outcome
        else:
            due.append(experiment)
    yield from executor.run(due)
