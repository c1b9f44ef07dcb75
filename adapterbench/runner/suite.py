"""Runs many experiments, here or on a cluster, and skips those that are done."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from adapterbench.experiment import Experiment
from adapterbench.runner import run_members
from adapterbench.runner.cache import Cache, Choice, Machine, describe_machine
from adapterbench.runner.groups import groups_of, joined
from adapterbench.runner.saving import Outcome
from adapterbench.schema.messages import Report

Watch = Callable[[Experiment], AbstractContextManager[Report]]


class Executor(Protocol):
    def machines(self, choice: Choice) -> Iterable[Machine]: ...

    def run(self, experiments: Sequence[Experiment]) -> Iterator[Outcome]:
        """Yields each outcome once its result is saved, in any order."""


@dataclass(frozen=True)
class LocalExecutor:
    watch: Watch
    verbose: bool = False
    job: str | None = None
    largest_group: int = 1

    def machines(self, choice: Choice) -> Iterable[Machine]:
        return describe_machine(choice)

    def run(self, experiments: Sequence[Experiment]) -> Iterator[Outcome]:
        waiting = groups_of(experiments, self.largest_group)
        while waiting:
            group = waiting.pop(0)
            with self.watch(joined(group)) as progress:
                outcomes = run_members(group, progress, self.verbose, self.job)
            yield from outcomes.values()
            if any(outcome.interrupted for outcome in outcomes.values()):
                return
            # Members that the group left unmeasured run next, each alone.
            retries = [[member] for member in group if member.name not in outcomes]
            waiting = retries + waiting


def run_suite(
    experiments: Sequence[Experiment], executor: Executor, force: bool
) -> Iterator[Outcome]:
    cache = Cache(executor.machines)
    due = []
    for experiment in experiments:
        outcome = None if force else cache.find(experiment)
        if outcome:
            yield outcome
        else:
            due.append(experiment)
    yield from executor.run(due)
