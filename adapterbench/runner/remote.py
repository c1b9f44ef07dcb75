"""What is sent to a Dask worker, and the code that measures it there, in a process of its own."""

import asyncio
import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import dask
import psutil
from distributed import get_worker

from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.experiment import Experiment
from adapterbench.runner import conduct
from adapterbench.runner.lock import device_lock
from adapterbench.runner.suite import Choice, Machine, describe_machine
from adapterbench.schema.events import Event, Failure, Measurements
from adapterbench.storage.fingerprint import model_files
from adapterbench.storage.provenance import describe_packages, describe_system

MAX_MODEL_BYTES = 2**30
# Only these files go with the weights, since a Trainer's checkpoint also holds the optimizer's
# state, which is larger than all of them.
_COMPANION_SUFFIXES = (".json", ".model", ".txt", ".jinja")


@dataclass(frozen=True)
class JobBundle:
    """An experiment, and the contents of its model and weight files by folder.

    The settings, the adapter's config and the prompts travel inside the `Experiment`.
    """

    experiment: Experiment
    folders: dict[Path, dict[str, bytes]]

    @classmethod
    def of(cls, experiment: Experiment) -> Self:
        folders: dict[Path, list[Path]] = {}
        base = Path(experiment.model)
        files = model_files(experiment)
        small = sum(file.stat().st_size for file in files) <= MAX_MODEL_BYTES
        if files and small and base.resolve().is_relative_to(experiment.root.resolve()):
            folders[base] = files
        for weights in _weights(experiment.adapter):
            beside = (f for f in weights.parent.iterdir() if f.suffix in _COMPANION_SUFFIXES)
            folders.setdefault(weights.parent, []).extend([weights, *filter(Path.is_file, beside)])
        return cls(
            experiment,
            {
                folder: {str(file.relative_to(folder)): file.read_bytes() for file in paths}
                for folder, paths in folders.items()
            },
        )

    def unpack(self, scratch: Path) -> tuple[Experiment, dict[Path, Path]]:
        """Writes the files under `scratch`.

        Returns the experiment with its paths changed to match, and the new place of each folder.
        """
        moved = {folder: scratch / f"folder-{n:03}" for n, folder in enumerate(self.folders)}
        for folder, files in self.folders.items():
            for name, content in files.items():
                (moved[folder] / name).parent.mkdir(parents=True, exist_ok=True)
                (moved[folder] / name).write_bytes(content)

        def relocated(spec: AdapterSpec) -> AdapterSpec:
            weights = moved[spec.weights.parent] / spec.weights.name if spec.weights else None
            return replace(spec, weights=weights, experts=tuple(map(relocated, spec.experts)))

        sent = self.experiment
        model = str(moved.get(Path(sent.model), sent.model))
        adapter = relocated(sent.adapter) if sent.adapter else None
        return replace(sent, model=model, adapter=adapter), moved


def _weights(spec: AdapterSpec | None) -> Iterator[Path]:
    """Yields the weight files of an adapter and of its experts."""
    if not spec:
        return
    for each in (spec, *spec.experts):
        if each.weights:
            yield each.weights


@dataclass(frozen=True)
class JobResult:
    """What a worker sends back. The caller makes the result, since it has the suite."""

    failure: Failure | None
    measured: Measurements = field(default_factory=Measurements)
    duration: float = 0.0
    packages: dict[str, str | None] = field(default_factory=dict)
    system: dict[str, str | None] = field(default_factory=dict)


class _Abandoned(Exception):
    """The caller is gone, or no longer wants this run."""


async def describe(choice: Choice) -> list[Machine]:
    """Returns this Dask worker's machine, or an empty list if it lacks the device."""
    _remove_nanny_variables()
    # This runs in a thread, so that the worker goes on answering the scheduler.
    return list(await asyncio.to_thread(describe_machine, choice))


def measure(bundle: JobBundle, job: str | None, verbose: bool) -> JobResult:
    """Unpacks the bundle on this Dask worker, and runs its experiment with the device locked."""
    _remove_nanny_variables()
    worker = get_worker()
    measured = Measurements()
    task = worker.state.tasks[worker.get_current_task()]

    def report(event: Event) -> None:
        # Dask cannot stop a thread, so the thread itself checks for a cancellation.
        if task.state == "cancelled":
            raise _Abandoned
        measured.add(event)

    with tempfile.TemporaryDirectory() as scratch:
        experiment, moved = bundle.unpack(Path(scratch))
        if os.path.isabs(experiment.model) and not os.path.isdir(experiment.model):
            problem = (
                f"{experiment.model} is not on the worker. Only a model inside the suite and of "
                f"at most {MAX_MODEL_BYTES // 2**30} GiB is sent along. Copy it there."
            )
            return JobResult(Failure(str(experiment.error("model_id", problem)), bad_input=True))
        with device_lock(experiment.settings.device, experiment.name, report):
            started = time.monotonic()
            failure = conduct([experiment], job, report, verbose)
    if failure:
        # The message should name the caller's folders, and not their copies on this worker.
        for original, copy in moved.items():
            failure = replace(failure, cause=failure.cause.replace(str(copy), str(original)))
    duration = time.monotonic() - started
    return JobResult(
        failure=failure,
        measured=measured,
        duration=duration,
        packages=describe_packages(),
        system=describe_system(),
    )


def _remove_nanny_variables() -> None:
    """Removes the environment variables that Dask's nanny process added for this worker.

    They give the worker one thread and other malloc settings, which a run would inherit.
    """
    if multiprocessing.parent_process():
        started_with = psutil.Process(os.getppid()).environ()
        for part in ("pre-spawn-environ", "environ"):
            for name in dask.config.get(f"distributed.nanny.{part}").keys() - started_with.keys():
                os.environ.pop(name, None)
        if "PYTHONHASHSEED" not in started_with:
            os.environ.pop("PYTHONHASHSEED", None)
