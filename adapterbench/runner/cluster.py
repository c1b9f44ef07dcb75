"""Sends experiments to Dask workers, one to each at a time, and saves results as they arrive."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

from distributed import Client, KilledWorker, wait

from adapterbench.errors import InputError, first_line, show
from adapterbench.experiment.experiment import Experiment
from adapterbench.runner import remote
from adapterbench.runner.assemble import assemble
from adapterbench.runner.remote import JobBundle
from adapterbench.runner.saving import Outcome, save_result
from adapterbench.runner.signals import Cancellation
from adapterbench.runner.suite import Choice, Machine
from adapterbench.schema.events import Failure
from adapterbench.storage.provenance import Provenance

CONNECT_TIMEOUT_S = 15
_POLL_S = 1.0


@dataclass(frozen=True)
class _Sent:
    """An experiment that was submitted, and the worker that it was sent to."""

    experiment: Experiment
    provenance: Provenance
    worker: str


@dataclass(frozen=True)
class Cluster:
    """The `Executor` for a Dask cluster. A worker here is Dask's, and starts one of ours."""

    client: Any
    say: Callable[[str], None]
    verbose: bool = False
    job: str | None = None

    def machines(self, choice: Choice) -> list[Machine]:
        self._workers()
        answers = self.client.run(remote.describe, choice, on_error="return")
        return [m for answer in answers.values() if isinstance(answer, list) for m in answer]

    def run(self, experiments: Sequence[Experiment]) -> Iterator[Outcome]:
        waiting = deque(experiments)
        sent: dict[Any, _Sent] = {}
        with Cancellation() as cancellation:
            while waiting or sent:
                with cancellation.allowed():
                    workers = self._workers()
                    idle = [w for w in workers if all(w != s.worker for s in sent.values())]
                    # An idle worker may be taken: Dask queues a lost worker's experiment on it.
                    room = max(len(workers) - len(sent), 0)
                    for worker in idle[: min(len(waiting), room)]:
                        experiment = waiting.popleft()
                        record = _Sent(experiment, Provenance.of(experiment), worker)
                        sent[self._send(experiment, worker)] = record
                    with suppress(TimeoutError):
                        wait(list(sent), _POLL_S, return_when="FIRST_COMPLETED")
                for future in [future for future in sent if future.done()]:
                    if job_result := self._collect(future):
                        yield _save(sent.pop(future), job_result)

    def _workers(self) -> list[str]:
        """Returns the workers' addresses. Waits while there are none, as in a batch queue."""
        said = False
        while not (workers := sorted(self.client.nthreads())):
            if not said:
                self.say("Waiting for a worker to join the cluster.")
            said = True
            time.sleep(_POLL_S)
        return workers

    def _send(self, experiment: Experiment, worker: str) -> Any:
        try:
            bundle = JobBundle.of(experiment)
        except OSError as error:
            raise InputError(f"{error.filename}: cannot be read: {error.strerror}.") from error
        self.say(f"{experiment.name}: sent to {worker}")
        return self.client.submit(
            remote.measure,
            bundle,
            self.job,
            self.verbose,
            workers=[worker],
            # This is what lets Dask run it again elsewhere if the worker is lost.
            allow_other_workers=True,
            pure=False,
        )

    def _collect(self, future: Any) -> remote.JobResult | None:
        """Returns what a finished job sent back, or a failure if it could not run.

        Returns None if the worker was lost along with the finished run, which Dask then repeats.
        """
        try:
            job_result: remote.JobResult = future.result(timeout=CONNECT_TIMEOUT_S)
        except TimeoutError:
            return None
        except KilledWorker:
            cause = "every worker that tried it was lost. See their logs, and their memory limits."
        except Exception as error:
            if future.cancelled():
                raise OSError("the scheduler dropped the work") from error
            cause = (
                f"the worker could not run it ({type(error).__name__}: {first_line(error)}). "
                "Install the same adapterbench on every worker."
            )
        else:
            return job_result
        return remote.JobResult(Failure(cause))


def require_safe_address(address: str) -> None:
    """Checks that the scheduler uses TLS or is on this machine.

    Whoever can reach a scheduler without TLS can run code on its workers and its callers.
    """
    try:
        parts = urlsplit(address if "://" in address else f"tcp://{address}")
        host = parts.hostname or ""
        is_safe = (
            parts.scheme in ("tls", "wss") or host == "localhost" or ip_address(host).is_loopback
        )
    except ValueError:
        is_safe = False
    if not is_safe:
        raise InputError(
            f"--cluster {show(address, 200)}: without TLS, anyone who reaches that scheduler can "
            "run code here. Use tls:// as docs/guides/run-a-suite.md shows, or an SSH tunnel to "
            "localhost. On a network that you trust, pass --plain-tcp."
        )


@contextmanager
def connect(address: str, say: Callable[[str], None], verbose: bool) -> Iterator[Cluster]:
    """Connects to a Dask scheduler. Leaving the context withdraws whatever is still running."""
    try:
        client = Client(address, timeout=CONNECT_TIMEOUT_S)
    except (OSError, ValueError, RuntimeError, TypeError) as error:
        raise InputError(
            f"--cluster {show(address, 200)}: no Dask scheduler answers ({first_line(error)}). "
            "Give the address that `dask scheduler` printed, such as tls://host:8786. "
            "For TLS, name your certificate, its key and the authority in Dask's configuration."
        ) from error
    try:
        yield Cluster(client, say, verbose)
    except Exception as error:
        if isinstance(error, OSError) or client.status != "running":
            raise ConnectionError(
                f"The cluster was lost ({first_line(error)}). Finished results are saved, and the "
                "same command resumes."
            ) from error
        raise
    finally:
        with suppress(OSError):
            client.close(timeout=CONNECT_TIMEOUT_S)


def _save(sent: _Sent, job_result: remote.JobResult) -> Outcome:
    failure = job_result.failure
    provenance = replace(sent.provenance, packages=job_result.packages, system=job_result.system)
    result = assemble(
        sent.experiment, provenance, job_result.measured, failure, job_result.duration
    )
    return replace(
        save_result(result, sent.experiment), bad_input=bool(failure and failure.bad_input)
    )
