"""Notices other work on the machine while the arms are timed."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from adapterbench.schema.messages import Note, Report
from adapterbench.worker.devices import Device, usable_cores

# The kernel counts in ticks, too coarsely to judge a shorter stretch.
_SHORTEST_S = 2.0
_BUSY_SHARE = 0.1


@contextmanager
def watching_neighbours(device: Device, report: Report) -> Iterator[None]:
    """Reports a note at the end if other work used the CPU or the GPU in the meantime."""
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
