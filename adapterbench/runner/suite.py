"""Runs many experiments, here or on a cluster, and skips those whose result is up to date."""

import glob
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Protocol

from adapterbench.errors import InputError
from adapterbench.experiment.engine import engine_of
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.paths import TEMPORARY, TRACKED, result_folder
from adapterbench.hub import resolve_revision
from adapterbench.runner import run_members
from adapterbench.runner.groups import groups_of, joined
from adapterbench.runner.lock import device_lock
from adapterbench.runner.saving import Outcome
from adapterbench.runner.supervisor import supervise
from adapterbench.schema.events import Report
from adapterbench.schema.result import BenchmarkStatus, Result
from adapterbench.schema.sections import Hardware
from adapterbench.storage.fingerprint import identity_of
from adapterbench.storage.provenance import describe_packages, git_state
from adapterbench.storage.reading import read_result
from adapterbench.storage.routing import is_official
from adapterbench.storage.staleness import code_change, folder_change

Choice = tuple[str, int | None]
"""The settings `device` and `num_threads`."""
Watch = Callable[[Experiment], AbstractContextManager[Report]]
"""Shows an experiment's progress while it runs. The context gives the `Report` for its events."""

_DESCRIBE_TIMEOUT_S = 300

# A run records the GPUs that its model landed on, which may be fewer than there are.
_MAY_DIFFER = {"ram_mb", "num_accelerators", "accelerator_memory_mb"}


@dataclass(frozen=True)
class Machine:
    """The hardware and the packages that an experiment would run on."""

    hardware: Hardware
    packages: dict[str, str | None]

    def could_have_made(self, result: Result) -> bool:
        here, other = self.hardware, result.run_info.hardware
        return (
            here.model_dump(exclude=_MAY_DIFFER) == other.model_dump(exclude=_MAY_DIFFER)
            and (other.num_accelerators or 0) <= (here.num_accelerators or 0)
            and not code_change(result, self.packages)
        )


def describe_machine(choice: Choice) -> Iterable[Machine]:
    """Asks a worker for this machine's hardware. Returns nothing if it lacks the device."""
    device, _ = choice
    job = "adapterbench.worker.devices:report_hardware"
    verbose = False
    events: list[object] = []
    # The worker imports torch, which would disturb a run that is being timed.
    with device_lock(device, "a suite", events.append):
        supervise(job, choice, events.append, verbose, _DESCRIBE_TIMEOUT_S)
    return [Machine(e, describe_packages()) for e in events if isinstance(e, Hardware)]


class Cache:
    """Looks up stored results. It asks the machines and the hub only once one may be reusable."""

    def __init__(self, machines: Callable[[Choice], Iterable[Machine]]) -> None:
        self._machines = cache(machines)
        self._revision = cache(_revision)

    def find(self, experiment: Experiment) -> Outcome | None:
        """Returns the experiment's stored result if it is up to date, or else None."""
        settings = experiment.settings
        if not engine_of(experiment).can_reuse_results():
            return None
        if experiment.scoring.flags or experiment.keeps_text:
            # No stored result has the outputs that these need.
            return None
        files = self._stored_files(experiment)
        identity = identity_of(experiment) if files else {}
        for file in files:
            with suppress(InputError):
                result = read_result(file)
                if (
                    result.run_info.status is BenchmarkStatus.SUCCESS
                    and result.run_info.experiment_name == experiment.name
                    and result.run_info.identity
                    and not folder_change(result, experiment, identity)
                    and result.meta_info.model_revision
                    == self._revision(experiment.model, settings.revision)
                    and any(
                        machine.could_have_made(result)
                        for machine in self._machines((settings.device, settings.num_threads))
                    )
                ):
                    return Outcome(result, file, cached=True)
        return None

    def _stored_files(self, experiment: Experiment) -> list[Path]:
        """Returns the result files that may be reusable, in the order in which to try them."""
        root = experiment.root
        name = experiment.name
        branch = (experiment.git or git_state(root)).branch
        files = [result_folder(root, TRACKED) / f"{name}.json"]
        overrides_the_adapter = bool(experiment.adapter and experiment.adapter.overridden)
        # A run on main is there to fill the tracked folder, whatever a branch has measured.
        if not is_official(branch, experiment.overridden, root, overrides_the_adapter):
            earlier = sorted((root / TEMPORARY).glob(f"{glob.escape(name)}.[0-9]*.json"))
            files = [root / TEMPORARY / f"{name}.json", *files, *reversed(earlier)]
        return [file for file in files if file.is_file()]


def _revision(model: str, revision: str | None) -> str | None:
    try:
        return resolve_revision(model, revision)
    except Exception:
        # It matches no result, and the run will say what is wrong.
        return "unknown"


class Executor(Protocol):
    """Runs the experiments of a suite. It is a `LocalExecutor`, or a `Cluster` from cluster.py."""

    def machines(self, choice: Choice) -> Iterable[Machine]: ...

    def run(self, experiments: Sequence[Experiment]) -> Iterator[Outcome]:
        """Yields each outcome once its result is saved, in any order."""


@dataclass(frozen=True)
class LocalExecutor:
    """Runs experiments on this machine, one group after another."""

    watch: Watch
    verbose: bool = False
    largest_group: int = 1

    def machines(self, choice: Choice) -> Iterable[Machine]:
        return describe_machine(choice)

    def run(self, experiments: Sequence[Experiment]) -> Iterator[Outcome]:
        waiting = groups_of(experiments, self.largest_group)
        while waiting:
            group = waiting.pop(0)
            with self.watch(joined(group)) as progress:
                outcomes = run_members(group, progress, self.verbose)
            yield from outcomes.values()
            if any(outcome.interrupted for outcome in outcomes.values()):
                return
            # Members that the group left unmeasured run next, each alone.
            retries = [[member] for member in group if member.name not in outcomes]
            waiting = retries + waiting


def run_suite(
    experiments: Sequence[Experiment], executor: Executor, force: bool
) -> Iterator[Outcome]:
    """Yields the stored results that are up to date, and runs the rest. `force` runs them all."""
    cache = Cache(executor.machines)
    due = []
    for experiment in experiments:
        outcome = None if force else cache.find(experiment)
        if outcome:
            yield outcome
        else:
            due.append(experiment)
    yield from executor.run(due)
