"""Controls and watches the worker's own process: its life, pauses, memory and compilations."""

import ctypes
import gc
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from adapterbench.files import MIB

# The numbers of options of Linux's prctl and of glibc's mallopt.
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

resumptions: list[int] = []
"""One entry for each time that this process went on after being stopped."""


def is_worker() -> bool:
    """Returns True in a worker process, and False inside somebody else's program."""
    return getattr(sys.modules["__main__"].__spec__, "name", "") == "adapterbench.worker.main"


def count_resumptions() -> None:
    if hasattr(signal, "SIGCONT"):
        signal.signal(signal.SIGCONT, lambda number, _: resumptions.append(number))


def settle_allocator() -> None:
    """Has glibc keep freed memory for reuse, and has that memory ready.

    Otherwise it hands a long prompt's activations back to the system, and whichever arm comes next
    pays for the page faults. Somebody else's program keeps its limits: there glibc only learns from
    these blocks, as it does in any process that has freed so much.
    """
    if is_worker():
        _set_allocator(mapped_from=32 * MIB, trimmed_from=1024 * MIB)
    # Each block is just under the threshold, so it comes from the heap and stays there once freed.
    blocks = [b"." * (31 * MIB) for _ in range(4)]
    blocks.clear()


@contextmanager
def leaving_no_holes() -> Iterator[None]:
    """Has glibc map each large block on its own in the body, and so return it once it is freed.

    Building a model frees many temporaries between the tensors that stay. Later activations would
    spread over those holes, and make the model seem larger than an equal one that was loaded.
    """
    _set_allocator(mapped_from=128 * 1024, trimmed_from=128 * 1024)
    yield
    # glibc raises its limits to these by itself, in a process that frees large blocks.
    _set_allocator(mapped_from=32 * MIB, trimmed_from=64 * MIB)


def _set_allocator(mapped_from: int, trimmed_from: int) -> None:
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, mapped_from)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, trimmed_from)


def yield_to_parent() -> None:
    """Has Linux kill this process with its parent, and before it when memory runs out.

    That works even when this process is stuck in native code.
    """
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            Path("/proc/self/oom_score_adj").write_text("1000")


def graphs_compiled() -> int:
    """Returns the number of graphs that torch has compiled in this process so far."""
    utils = sys.modules.get("torch._dynamo.utils")
    return int(utils.counters["stats"]["unique_graphs"]) if utils else 0


@contextmanager
def collector_paused() -> Iterator[None]:
    """Turns the garbage collector off.

    A collection walks the objects of all arms, and would be billed to the running one.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
