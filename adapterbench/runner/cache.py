"""Finds the result that makes running an experiment needless."""

import glob
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from adapterbench.errors import InputError
from adapterbench.experiment import Experiment
from adapterbench.experiment.hub import resolve_revision
from adapterbench.runner import Outcome
from adapterbench.runner.machine import Choice, Machine
from adapterbench.schema.result import BenchmarkStatus
from adapterbench.storage.fingerprint import describes, weights_digest
from adapterbench.storage.provenance import git_state
from adapterbench.storage.reading import load
from adapterbench.storage.routing import TEMPORARY, TRACKED, is_official


class Cache:
    """The machines and the hub are asked only once there is a result that may serve."""

    def __init__(self, machines: Callable[[Choice], Iterable[Machine]]) -> None:
        self._machines = cache(machines)
        self._revision = cache(_revision)
        self._git_state = cache(git_state)

    def find(self, experiment: Experiment) -> Outcome | None:
        settings, files = experiment.settings, self._candidates(experiment)
        weights = weights_digest(experiment) if files else None
        for file in files:
            with suppress(InputError):
                result = load(file)
                if (
                    result.run_info.status is BenchmarkStatus.SUCCESS
                    and result.run_info.experiment_name == experiment.name
                    and describes(result, experiment, weights)
                    and result.meta_info.model_revision
                    == self._revision(experiment.model, settings.revision)
                    and any(
                        machine.could_have_made(result)
                        for machine in self._machines((settings.device, settings.num_threads))
                    )
                ):
                    return Outcome(result, file, cached=True)
        return None

    def _candidates(self, experiment: Experiment) -> list[Path]:
        root, name = experiment.root, experiment.name
        files = [root / TRACKED / f"{name}.json"]
        # A run on main is there to fill the tracked folder, whatever a branch has measured.
        if not is_official(self._git_state(root).branch, experiment.overridden):
            earlier = sorted((root / TEMPORARY).glob(f"{glob.escape(name)}.[0-9]*.json"))
            files = [root / TEMPORARY / f"{name}.json", *files, *reversed(earlier)]
        return [file for file in files if file.is_file()]


def _revision(model: str, revision: str | None) -> str | None:
    try:
        return resolve_revision(model, revision)
    except Exception:
        # It matches no result, and the run will say what is wrong.
        return "unknown"
