"""The worker process: does one job, and reports to its parent over standard input and output."""

import gc
import os
import pickle
import pkgutil
import queue
import signal
import sys
import threading
import traceback
from contextlib import suppress
from importlib import import_module
from typing import BinaryIO

from adapterbench.errors import (
    InputError,
    NothingToCompare,
    ServerError,
    TooBusy,
    first_line,
    is_out_of_memory,
)
from adapterbench.schema.events import Event, Failure
from adapterbench.worker.process import count_resumptions, yield_to_parent


class _Parent:
    """The worker's end of the pipes to its parent."""

    def __init__(self, incoming: BinaryIO, outgoing: BinaryIO) -> None:
        self._incoming = incoming
        self._outgoing = outgoing
        self._replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def report(self, message: Event | Failure | None) -> None:
        """Sends a message and waits for the reply, so that the parent never works during timing.

        None says that the job is done.
        """
        pickle.dump(message, self._outgoing)
        self._outgoing.flush()
        self._replies.get()

    def _listen(self) -> None:
        while reply := self._incoming.read(1):
            self._replies.put(reply)
        # The pipe closes when the parent ends, however it ends.
        with suppress(OSError, AttributeError):
            # The worker leads a process group, with any server that it started.
            os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(1)


def main() -> None:
    yield_to_parent()
    count_resumptions()
    # Libraries print, and the pipes must carry only messages. So they move off stdin and stdout.
    incoming = os.fdopen(os.dup(0), "rb")
    outgoing = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    # Importing torch and transformers makes a million objects, and none of them is garbage.
    gc.disable()
    # This need not wait for the order. If it fails, it fails again below, where that is reported.
    with suppress(Exception):
        import_module(sys.argv[1])
    job_name, order = pickle.load(incoming)
    parent = _Parent(incoming, outgoing)
    try:
        job = pkgutil.resolve_name(job_name)
        gc.freeze()
        gc.enable()
        job(order, parent.report)
    except Exception as error:
        traceback.print_exc()
        parent.report(failure_of(error))
    else:
        parent.report(None)


def failure_of(error: Exception) -> Failure:
    """Returns the message that tells the parent why the job failed."""
    if isinstance(error, InputError):
        return Failure(str(error), bad_input=True, all_skipped=isinstance(error, NothingToCompare))
    if isinstance(error, TooBusy):
        return Failure(str(error), too_busy=True)
    if isinstance(error, ServerError):
        return Failure(str(error))
    cause = f"{type(error).__name__}: {first_line(error)}"
    if is_out_of_memory(error):
        cause = f"out of memory ({cause}). Use a smaller model or dtype, or shorter prompts."
    return Failure(cause, out_of_memory=is_out_of_memory(error))


if __name__ == "__main__":
    main()
