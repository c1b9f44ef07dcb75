"""The code that runs on a Dask worker. Like a local run, it measures in a separate process."""

import asyncio
import multiprocessing
import os
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import dask
import psutil
from distributed import get_worker

from adapterbench.runner import conduct
from adapterbench.runner.bundle import MAX_MODEL_BYTES, JobBundle
from adapterbench.runner.cache import Choice, Machine, describe_machine
from adapterbench.runner.lock import device_lock
from adapterbench.schema.messages import Event, Failure, Measurements
from adapterbench.storage.provenance import describe_packages, describe_system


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
    _remove_nanny_variables()
    # This runs in a thread, so that the worker goes on answering the scheduler.
    return list(await asyncio.to_thread(describe_machine, choice))


def measure(bundle: JobBundle, job: str | None, verbose: bool) -> JobResult:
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
        with device_lock(experiment.settings.device, report):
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
