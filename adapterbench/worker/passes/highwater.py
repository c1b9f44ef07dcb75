"""True peaks of RAM and accelerator memory over a stretch of work."""

import ctypes
import gc
import re
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil

from adapterbench.files import MIB
from adapterbench.schema.generation import MemoryLog
from adapterbench.worker.devices import Device


@dataclass(frozen=True)
class Reading:
    """Bytes."""

    ram: int
    allocated: int | None = None
    reserved: int | None = None

    def in_mib(self, less_ram: int = 0, less: int = 0) -> tuple[float, float | None, float | None]:
        allocated, reserved = (
            size and round((size - less) / MIB, 1) for size in (self.allocated, self.reserved)
        )
        return round((self.ram - less_ram) / MIB, 1), allocated, reserved

    def less(self, other: "Reading") -> "Reading":
        allocated = self.allocated and self.allocated - (other.allocated or 0)
        reserved = self.reserved and self.reserved - (other.reserved or 0)
        return Reading(self.ram - other.ram, allocated, reserved)

    def as_log(self, stage: str) -> MemoryLog:
        ram, allocated, reserved = self.in_mib()
        return MemoryLog(
            stage=stage,
            ram_mb=ram,
            accelerator_allocated_mb=allocated,
            accelerator_reserved_mb=reserved,
        )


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


class HighWater:
    """Uses the kernel's and the allocator's high-water marks, and polls where there are none."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._done = threading.Event()
        self._poller = threading.Thread(target=self._poll, daemon=True)
        self._latest = self.peak = Reading(0)
        self.by_lap: dict[str, Reading] = {}

    def __enter__(self) -> Self:
        self._device.reset_peak()
        self._kernel_keeps_mark = reset_mark()
        self._latest = read(self._device)
        if not self._kernel_keeps_mark or (self._device.usage() and not self._device.peak()):
            self._poller.start()
        return self

    def __exit__(self, failed: object, *_: object) -> None:
        self._done.set()
        if self._poller.ident:
            self._poller.join()
        if not failed:
            self.lap()

    def lap(self, name: str | None = None) -> None:
        """Notes the peak since the last lap, under its name if it has one."""
        device = self._device
        device.synchronize()
        marks = Reading(_kernel_mark() if self._kernel_keeps_mark else 0, *(device.peak() or ()))
        now = read(device)
        highest, self._latest = higher(higher(self._latest, now), marks), now
        self.peak = higher(self.peak, highest)
        device.restart_peak()
        reset_mark()
        if name:
            self.by_lap[name] = higher(self.by_lap.get(name, highest), highest)

    def _poll(self) -> None:
        while not self._done.wait(0.001):
            self._latest = higher(read(self._device), self._latest)


def higher(one: Reading, other: Reading) -> Reading:
    def larger(a: int | None, b: int | None) -> int | None:
        return a if b is None else max(a or 0, b)

    return Reading(
        max(one.ram, other.ram),
        larger(one.allocated, other.allocated),
        larger(one.reserved, other.reserved),
    )


def reset_mark() -> bool:
    """False where the system keeps no mark that can be reset."""
    try:
        Path("/proc/self/clear_refs").write_text("5")
        return _kernel_mark() > 0
    except OSError:
        return False


def _kernel_mark() -> int:
    found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 if found else 0
