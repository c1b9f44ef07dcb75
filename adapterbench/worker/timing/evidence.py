"""Notices other work on the machine, and how long it kept a process's threads from running."""

import os
import sys
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from adapterbench.schema.events import Note, Report
from adapterbench.worker.devices import Device
from adapterbench.worker.host import usable_cores

WITHOUT = "ADAPTERBENCH_NO_EVIDENCE"
"""The variable that turns `Evidence` off. Tests set it, so as not to depend on other load."""
# Each watched thread holds a file open. Whatever disturbs the others disturbs some of these too.
_MOST_THREADS = 64

# The kernel counts in ticks, too coarsely to judge a shorter stretch.
_SHORTEST_S = 2.0
# The machine is busy if other work takes over this share of its usable cores.
_BUSY_SHARE = 0.1


class _Reading(NamedTuple):
    queued_ns: dict[int, int]
    """How long each thread has queued for a core, by the descriptor of its schedstat file."""
    off_core_s: float
    sleeps: int


class Evidence:
    """Measures how long other work kept a process's threads from running.

    The second field of a thread's schedstat is the time for which it has queued for a core. A
    hypervisor that takes the core away leaves no trace there. For our own thread that shows as time
    in which it neither ran nor slept.
    """

    def __init__(self, pid: int) -> None:
        self._is_ours = pid == os.getpid()
        self._files: list[int] = []
        weakref.finalize(self, _close, self._files)
        for path in _schedstats_of_busiest_threads(pid):
            with suppress(OSError):
                self._files.append(os.open(path, os.O_RDONLY))
        self.mark()

    @classmethod
    def of(cls, pid: int | None = None) -> "Evidence | None":
        """Watches the threads that the process has now. Returns None if there is no record."""
        if sys.platform != "linux" or os.environ.get(WITHOUT):
            return None
        evidence = cls(pid or os.getpid())
        return evidence if evidence._files else None

    def mark(self) -> None:
        self._marked = self._read()

    def waited(self) -> float:
        """Returns the seconds for which the threads were kept from running since `mark`."""
        then = self._marked
        now = self._read()
        queued = sum(ns - then.queued_ns.get(file, ns) for file, ns in now.queued_ns.items()) / 1e9
        stolen: float = 0
        if self._is_ours and now.sleeps == then.sleeps:
            stolen = now.off_core_s - then.off_core_s
        return round(max(queued, stolen), 6)

    def _read(self) -> _Reading:
        import resource

        queued = {}
        for file in self._files:
            # A thread may have ended.
            with suppress(OSError):
                queued[file] = int(os.pread(file, 128, 0).split()[1])
        sleeps = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        off_core_s = time.perf_counter() - time.thread_time()
        return _Reading(queued, off_core_s, sleeps)


def _schedstats_of_busiest_threads(pid: int) -> list[Path]:
    """Returns the schedstat files of the threads that have run longest."""
    ran = {}
    for path in Path(f"/proc/{pid}/task").glob("*/schedstat"):
        with suppress(OSError):
            ran[path] = int(path.read_bytes().split()[0])
    # A kernel that keeps no statistics shows zeros.
    recorded = [path for path, nanoseconds in ran.items() if nanoseconds]
    return sorted(recorded, key=lambda path: ran[path])[-_MOST_THREADS:]


def _close(files: list[int]) -> None:
    for file in files:
        os.close(file)


@contextmanager
def watching_neighbours(device: Device, report: Report) -> Iterator[None]:
    """Reports a note at the end if other work used the CPU or the GPU in the meantime."""
    if device.kind == "cpu" and not os.environ.get(WITHOUT) and Evidence.of() is None:
        report(
            Note(
                "This system keeps no record of when other work held a core, so disturbed steps "
                "stay in the figures and widen the intervals. Keep the machine quiet."
            )
        )
    sharing = device.other_processes()
    started = time.monotonic()
    before = _cpu_seconds_of_others()
    yield
    elapsed = time.monotonic() - started
    cores = (_cpu_seconds_of_others() - before) / max(elapsed, 1e-9)
    if elapsed >= _SHORTEST_S and cores > _BUSY_SHARE * usable_cores():
        busy = f"The machine was busy: other work took {cores:.1f} of {usable_cores()} cores."
        report(Note(f"{busy} Stop it for true times and tight intervals.", topic="busy"))
    if count := max(sharing, device.other_processes()):
        advice = "Stop them, or choose a free one with --set device=cuda:N."
        report(Note(f"{count} other process(es) used the same GPU. {advice}"))


def _cpu_seconds_of_others() -> float:
    """Returns the CPU time that other work has taken on the cores that this process may use.

    That includes what a hypervisor took away.
    """
    process = psutil.Process()
    cores = psutil.cpu_times(percpu=True)
    allowed = process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(len(cores))
    busy = sum(
        getattr(core, kind, 0.0)
        for index, core in enumerate(cores)
        if index in allowed
        for kind in ("user", "nice", "system", "steal")
    )
    for ours in (process, *process.children()):
        with suppress(psutil.Error):
            times = ours.cpu_times()
            busy -= times.user + times.system
    return float(busy)
