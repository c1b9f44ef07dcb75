"""Starts a worker process, passes its events on, and says why if it ends early."""

import math
import os
import pickle
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from adapterbench.schema.events import Failure, Report

_CLOSED = object()
"""The message that stands for the end of the worker's output."""
# Windows has no `signal.SIGKILL`.
_SIGKILL = 9
_EXIT_WAIT_S = 5
_POLL_S = 1.0
# A turn of the relay loop takes `_POLL_S` at most, unless the command was paused, as by Ctrl-Z.
# Time beyond this limit is taken for such a pause, and does not count towards the timeout.
_LONGEST_TURN_S = 2.0
_LOG_TAIL_BYTES = 2000
_MAX_QUOTED_CHARS = 300


def supervise(
    job: str, order: Any, report: Callable[[Any], None], verbose: bool, timeout: float | None
) -> Failure | None:
    """Runs `job`, a "module:function" that takes `order` and `report`, in a worker."""
    kills_before = _oom_kills()
    with tempfile.TemporaryFile() as log:
        worker = subprocess.Popen(
            # -P keeps the working directory, which may be a stranger's folder, off the import path.
            [sys.executable, "-P", "-X", "faulthandler", "-m", "adapterbench.worker.main"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if verbose else log,
            env=_environment(),
            # Ctrl-C then reaches the parent alone, and the worker's children can die with it.
            start_new_session=True,
        )
        try:
            ending = _relay(worker, (job, order), timeout, report)
            if ending is _CLOSED:
                with suppress(subprocess.TimeoutExpired):
                    worker.wait(_EXIT_WAIT_S)
        finally:
            _stop(worker)
        if ending is _CLOSED:
            oom_killer_ran = _oom_kills() > kills_before
            cause = _cause_of_death(worker.returncode, oom_killer_ran, log)
            return Failure(cause, out_of_memory=worker.returncode == -_SIGKILL)
        return ending if isinstance(ending, Failure) else None


def _relay(
    worker: subprocess.Popen[bytes], order: Any, timeout: float | None, report: Report
) -> object:
    """Passes events on to `report`, and returns the last message: None, `Failure` or `_CLOSED`."""
    assert worker.stdin
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_exchange, args=(worker, order, messages), daemon=True).start()
    seconds_left = timeout or math.inf
    turn_started = time.monotonic()
    while True:
        seconds_left -= min(time.monotonic() - turn_started, _LONGEST_TURN_S)
        if seconds_left <= 0:
            break
        turn_started = time.monotonic()
        try:
            # A signal that lands on another thread is only acted on when this one wakes.
            message = messages.get(timeout=min(seconds_left, _POLL_S))
        except queue.Empty:
            continue
        if message is None or message is _CLOSED or isinstance(message, Failure):
            return message
        report(message)
        with suppress(OSError):
            # The worker waits for this reply before it goes on.
            os.write(worker.stdin.fileno(), b".")
    return Failure(
        f"still running after timeout_s={timeout:g}, so it was stopped. Raise timeout_s."
    )


def _exchange(
    worker: subprocess.Popen[bytes], order: Any, messages: queue.SimpleQueue[Any]
) -> None:
    """Sends the worker its order, and then queues its messages until the pipe closes."""
    assert worker.stdin and worker.stdout
    try:
        with worker.stdout, suppress(OSError, EOFError, ValueError, pickle.UnpicklingError):
            pickle.dump(order, worker.stdin)
            worker.stdin.flush()
            while True:
                messages.put(pickle.load(worker.stdout))
    finally:
        messages.put(_CLOSED)


def _stop(worker: subprocess.Popen[bytes]) -> None:
    """Kills the worker, and its children too where the system has process groups."""
    with suppress(OSError, AttributeError):
        os.killpg(worker.pid, signal.SIGKILL)
    worker.kill()
    worker.wait()
    with suppress(OSError):
        assert worker.stdin
        worker.stdin.close()


def _environment() -> dict[str, str]:
    # The worker must import the same packages as this process, installed or not.
    here = str(Path(__file__).parents[2])
    paths = [path for path in sys.path if path]
    return {
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "TOKENIZERS_PARALLELISM": "false",
        **os.environ,
        "PYTHONPATH": os.pathsep.join(paths if here in paths else [here, *paths]),
    }


def _cause_of_death(status: int, oom_killer_ran: bool, log: IO[bytes]) -> str:
    if status >= 0:
        log_size = log.seek(0, os.SEEK_END)
        log.seek(max(log_size - _LOG_TAIL_BYTES, 0))
        tail = log.read().decode(errors="replace").strip()
        last_line = tail.rpartition("\n")[2][:_MAX_QUOTED_CHARS]
        return f"the worker exited with status {status}" + (f": {last_line}" if last_line else ".")
    name = {member.value: member.name for member in signal.Signals}.get(-status, str(-status))
    if name != "SIGKILL":
        return f"the worker was ended by {name}. Run with -v to see where."
    why = "for lack of memory" if oom_killer_ran else "as the system does when out of memory"
    return f"the worker was killed (SIGKILL) {why}. Use a smaller model or dtype, or compare fewer."


def _oom_kills() -> int:
    """Returns how many processes Linux has killed for lack of memory, or 0 if that is unknown."""
    with suppress(OSError):
        if found := re.search(r"oom_kill (\d+)", Path("/proc/vmstat").read_text()):
            return int(found[1])
    return 0
