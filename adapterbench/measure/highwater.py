"""True peaks of RAM and accelerator memory over a stretch of work."""

import ctypes
import gc
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from adapterbench.devices import Device


@dataclass(frozen=True)
class Reading:
    """Bytes."""

    ram: int
    allocated: int | None = None
    reserved: int | None = None


def read(device: Device) -> Reading:
    return Reading(psutil.Process().memory_info().rss, *(device.usage() or ()))


def read_at_rest(device: Device) -> Reading:
    """Reads after freed memory has gone back to the system, as far as it can."""
    gc.collect()
    device.synchronize()
    device.reset_peak()
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
    return read(device)


def peak_during(work: Callable[[], object], device: Device) -> Reading:
    """Uses the kernel's and the allocator's high-water marks, and polls where there are none."""
    device.reset_peak()
    kernel_keeps_mark = _reset_ram_mark()
    highest = read(device)
    done = threading.Event()

    def poll() -> None:
        nonlocal highest
        while not done.wait(0.001):
            highest = _higher(highest, read(device))

    poller = threading.Thread(target=poll, daemon=True)
    if not kernel_keeps_mark or (device.usage() and not device.peak()):
        poller.start()
    try:
        work()
        device.synchronize()
    finally:
        done.set()
        if poller.ident:
            poller.join()
    marks = Reading(_ram_mark() if kernel_keeps_mark else 0, *(device.peak() or ()))
    return _higher(_higher(highest, read(device)), marks)


def _higher(one: Reading, other: Reading) -> Reading:
    def larger(a: int | None, b: int | None) -> int | None:
        return a if b is None else max(a or 0, b)

    return Reading(
        max(one.ram, other.ram),
        larger(one.allocated, other.allocated),
        larger(one.reserved, other.reserved),
    )


def _reset_ram_mark() -> bool:
    try:
        Path("/proc/self/clear_refs").write_text("5")
        return _ram_mark() > 0
    except OSError:
        return False


def _ram_mark() -> int:
    found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 if found else 0
