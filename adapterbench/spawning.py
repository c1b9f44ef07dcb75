"""Starts and stops a worker process. It imports little, so that a worker can be started at once."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


class WorkerProcess:
    """A worker, which imports the module of its job and then waits for its order."""

    def __init__(self, module: str, verbose: bool) -> None:
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 (`stop` closes it)
        self.process = subprocess.Popen(
            # -P keeps the working directory, which may be a stranger's folder, off the import path.
            [sys.executable, "-P", "-X", "faulthandler", "-m", "adapterbench.worker.main", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if verbose else self.log,
            env=_environment(),
            # Ctrl-C then reaches the parent alone, and the worker's children can die with it.
            start_new_session=True,
        )

    def stop(self) -> None:
        """Kills the worker, and its children too where the system has process groups."""
        with suppress(OSError, AttributeError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.wait()
        self.log.close()
        with suppress(OSError):
            assert self.process.stdin
            self.process.stdin.close()


_started_early: dict[str, WorkerProcess] = {}


def worker_for(module: str, verbose: bool) -> WorkerProcess:
    """Returns the worker that was started early for a job of this module, or else a new one."""
    return _started_early.pop(module, None) or WorkerProcess(module, verbose)


@contextmanager
def head_start(module: str, verbose: bool) -> Iterator[None]:
    """Starts a worker before its order is known, since importing torch takes it seconds."""
    with suppress(OSError):
        _started_early[module] = WorkerProcess(module, verbose)
    try:
        yield
    finally:
        cancel_head_starts()


def cancel_head_starts() -> None:
    """Stops the workers that have no order yet. Their imports must not disturb any timing."""
    while _started_early:
        _, worker = _started_early.popitem()
        worker.stop()
        assert worker.process.stdout
        worker.process.stdout.close()


def _environment() -> dict[str, str]:
    # The worker must import the same packages as this process, installed or not.
    here = str(Path(__file__).parents[1])
    paths = [path for path in sys.path if path]
    return {
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "TOKENIZERS_PARALLELISM": "false",
        **os.environ,
        "PYTHONPATH": os.pathsep.join(paths if here in paths else [here, *paths]),
    }
