"""Starts a worker process, passes its events on, and says why if it ends early."""

import math
import os
import pickle
import queue
import re
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from adapterbench.schema.events import Failure, Report
from adapterbench.spawning import worker_for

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
    module, _, _ = job.partition(":")
    worker = worker_for(module, verbose)
    try:
        ending = _relay(worker.process, (job, order), timeout, report)
        if ending is not _CLOSED:
            return ending if isinstance(ending, Failure) else None
        with suppress(subprocess.TimeoutExpired):
            worker.process.wait(_EXIT_WAIT_S)
        last_line = _last_line_of(worker.log)
    finally:
        worker.stop()
    status = worker.process.returncode
    cause = _cause_of_death(status, _oom_kills() > kills_before, last_line)
    return Failure(cause, out_of_memory=status == -_SIGKILL)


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


def _last_line_of(log: IO[bytes]) -> str:
    log_size = log.seek(0, os.SEEK_END)
    log.seek(max(log_size - _LOG_TAIL_BYTES, 0))
    tail = log.read().decode(errors="replace").strip()
    return tail.rpartition("\n")[2][:_MAX_QUOTED_CHARS]


def _cause_of_death(status: int, oom_killer_ran: bool, last_line: str) -> str:
    if status >= 0:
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
