"""Runs an experiment in a worker process, and saves a result however that ends."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from adapterbench.comparison.comparability import Conditions
from adapterbench.comparison.currency import folder_change
from adapterbench.errors import InputError
from adapterbench.experiment import Experiment
from adapterbench.experiment.paths import TEMPORARY, TRACKED
from adapterbench.experiment.training import idle_in_inference
from adapterbench.files import write_atomically
from adapterbench.runner.assemble import assemble
from adapterbench.runner.lock import device_lock
from adapterbench.runner.signals import Cancellation
from adapterbench.runner.supervisor import supervise
from adapterbench.runner.training import dropping_what_does_not_fit
from adapterbench.schema.encode import encode
from adapterbench.schema.messages import (
    Event,
    Failure,
    Finished,
    Measurements,
    Note,
    Progress,
    Report,
    SharedLockstep,
)
from adapterbench.schema.result import BenchmarkResult
from adapterbench.schema.run import BenchmarkStatus
from adapterbench.storage.provenance import Provenance
from adapterbench.storage.reading import load
from adapterbench.storage.routing import destination, file_stem, keep_earlier, rescue

MEASURE = "adapterbench.worker.passes:measure"


Analyse = Callable[[Experiment, Measurements, BenchmarkResult], None]
"""Fills in a study's section of the result, from whatever has been measured so far."""


Conduct = Callable[[Experiment, Report, bool], Failure | None]
"""In place of one worker's job: runs several, under one lock and for one result."""


@dataclass(frozen=True)
class Outcome:
    result: BenchmarkResult
    path: Path | None
    """None if no place at all took the file."""
    save_error: str | None = None
    """Why the result is not in the folder where it belongs."""
    bad_input: bool = False
    interrupted: bool = False
    cached: bool = False
    """Nothing ran, since this result was there already."""
    replaced: str | None = None
    """How the work of the result that this one replaced was different."""


def run_experiment(
    experiment: Experiment,
    progress: Report = lambda event: None,
    verbose: bool = False,
    job: str | Conduct = MEASURE,
    analyse: Analyse | None = None,
    save: bool = True,
) -> Outcome:

    with Cancellation() as cancellation:
        record = _Record(
            experiment, analyse, in_parts=callable(job) and experiment.command != "run"
        )

        def report(event: Event) -> None:
            record.add(event)
            progress(event)

        failure: Failure | None
        try:
            with cancellation.allowed(), device_lock(experiment.settings.device, report):
                if save:
                    record.begin()
                for warning in (*experiment.warnings, *idle_in_inference(experiment)):
                    report(Note(warning))
                report(Progress("start"))
                conduct = job if callable(job) else partial(run_worker, job)
                if experiment.trains and not callable(job):
                    conduct = partial(dropping_what_does_not_fit, conduct)
                failure = conduct(experiment, report, verbose)
            status = BenchmarkStatus.FAILED if failure else BenchmarkStatus.SUCCESS
        except KeyboardInterrupt:
            status = BenchmarkStatus.CANCELLED
            failure = Failure(f"stopped by {cancellation.signal or 'SIGINT'}")
        except OSError as error:
            status, failure = BenchmarkStatus.FAILED, Failure(f"{type(error).__name__}: {error}")
        result = record.result(status, failure)
        replaced = other_work_replaced(result, experiment) if save else None
        path, save_error = save_anywhere(result, experiment) if save else (None, None)
        if path:
            record.end()
    interrupted = status is BenchmarkStatus.CANCELLED or cancellation.signal is not None
    bad_input = bool(failure and failure.bad_input)
    return Outcome(result, path, save_error, bad_input, interrupted, replaced=replaced)


def run_worker(job: str, experiment: Experiment, report: Report, verbose: bool) -> Failure | None:
    timeout = experiment.settings.timeout_s
    timeout = timeout and timeout * experiment.budget_factor(len(experiment.arms))
    return supervise(job, experiment, report, verbose, timeout)


class _Record:
    """What is known so far, mirrored in `<name>.running.json` while the run lasts."""

    def __init__(self, experiment: Experiment, analyse: Analyse | None, in_parts: bool) -> None:
        """A study `in_parts` learns something only when a part has finished."""
        self._experiment, self._analyse, self._in_parts = experiment, analyse, in_parts
        self._provenance = Provenance.of(experiment)
        self._measurements = Measurements()
        stem = file_stem(experiment.name, experiment.command)
        self._file = experiment.root / TEMPORARY / f"{stem}.running.json"
        self._started = time.monotonic()
        self._begun = False
        self._written_stage: str | None = None
        self._next_write = 0.0

    def begin(self) -> None:
        """Until the device is ours, a running file of this name may be another run's."""
        self._begun, self._started = True, time.monotonic()
        with suppress(OSError):
            # One that is still there is all that a killed run left.
            keep_earlier(self._file)

    def add(self, event: Event) -> None:
        self._measurements.add(event)
        now, stage = time.monotonic(), self._measurements.stage
        due = stage != self._written_stage or now >= self._next_write
        if self._begun and (isinstance(event, Finished) if self._in_parts else due):
            with suppress(OSError):
                write_atomically(self._file, encode(self.result(BenchmarkStatus.RUNNING).to_dict()))
            self._written_stage = stage
            # The worker waits meanwhile, so writing may take a hundredth of the time at most.
            took = time.monotonic() - now
            self._next_write = now + (100 * took if self._measurements.generations else 0)

    def end(self) -> None:
        if self._begun:
            with suppress(OSError):
                self._file.unlink()

    def result(self, status: BenchmarkStatus, failure: Failure | None = None) -> BenchmarkResult:
        experiment, measured = self._experiment, self._measurements
        shared = measured.last(SharedLockstep)
        took = shared.seconds if shared else time.monotonic() - self._started
        result = assemble(experiment, self._provenance, measured, failure, took, status)
        if self._analyse:
            self._analyse(experiment, measured, result)
        return result


def other_work_replaced(result: BenchmarkResult, experiment: Experiment) -> str | None:
    if (file := destination(result.run_info, experiment.root)).parent.name == TRACKED:
        with suppress(InputError):
            old = load(file)
            unlike = Conditions.of(old).unlike(Conditions.of(result))
            change = folder_change(old, experiment, result.run_info.identity or {})
            return change or (f"its {unlike[0].key} differed" if unlike else None)
    return None


def save_anywhere(
    result: BenchmarkResult, experiment: Experiment
) -> tuple[Path | None, str | None]:
    try:
        return result.save(), None
    except OSError as error:
        reason = f"{error.filename2 or error.filename or experiment.root}: {error.strerror}"
        stem = file_stem(experiment.name, experiment.command)
        return rescue(stem, encode(result.to_dict()), experiment.root), reason
