"""Runs many experiments, here or on a cluster, and skips those that are done."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from adapterbench.experiment import Experiment
from adapterbench.runner import MEASURE, Outcome, run_experiment
from adapterbench.runner.cache import Cache, Choice, Machine, describe_machine
from adapterbench.runner.groups import Watch, groups_of, run_group


class Executor(Protocol):
    def machines(self, choice: Choice) -> Iterable[Machine]: ...

    def run(self, experiments: Sequence[Experiment]) -> Iterator[Outcome]:
        """Each outcome once its result is saved, in any order."""


@dataclass(frozen=True)
class LocalExecutor:
    watch: Watch
    verbose: bool = False
    job: str = MEASURE
    largest_group: int = 1

    def machines(self, choice: Choice) -> Iterable[Machine]:
        return describe_machine(choice)

    def run(self, experiments: Sequence[Experiment]) -> Iterator[Outcome]:
        for group in groups_of(experiments, self.largest_group):
            for outcome in self._run(group):
                yield outcome
                if outcome.interrupted:
                    return

    def _run(self, group: Sequence[Experiment]) -> Iterator[Outcome]:
        if len(group) > 1:
            return run_group(group, self.watch, self.verbose)
        with self.watch(group[0]) as progress:
            return iter([run_experiment(group[0], progress, self.verbose, self.job)])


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
