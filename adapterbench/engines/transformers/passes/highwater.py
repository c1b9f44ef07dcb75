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

_POLL_INTERVAL_S = 0.001


@dataclass(frozen=True)
class Reading:
    """Bytes of RAM, and of allocated and reserved memory if there is an accelerator."""

    ram: int
    allocated: int | None = None
    reserved: int | None = None

    def in_mib(self, less_ram: int = 0, less: int = 0) -> tuple[float, float | None, float | None]:
        """Returns RAM, allocated and reserved memory in MiB.

        `less_ram` bytes are first taken off the RAM, and `less` bytes off the other two. An
        accelerator's figure that is None or zero stays so.
        """
        allocated: float | None = self.allocated
        if allocated:
            allocated = round((allocated - less) / MIB, 1)
        reserved: float | None = self.reserved
        if reserved:
            reserved = round((reserved - less) / MIB, 1)
        return round((self.ram - less_ram) / MIB, 1), allocated, reserved

    def less(self, other: "Reading") -> "Reading":
        """Subtracts a reading. An accelerator's figure that is None or zero stays so."""
        allocated = self.allocated
        if allocated:
            allocated -= other.allocated or 0
        reserved = self.reserved
        if reserved:
            reserved -= other.reserved or 0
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
    ram = psutil.Process().memory_info().rss
    allocated, reserved = device.usage() or (None, None)
    return Reading(ram, allocated, reserved)


def read_at_rest(device: Device) -> Reading:
    """Reads after freed memory has gone back to the system, as far as it can."""
    gc.collect()
    device.synchronize()
    device.reset_peak()
    release_freed_ram()
    return read(device)


def release_freed_ram() -> None:
    """Has glibc hand its unused memory back to the system. Elsewhere it does nothing."""
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


class HighWater:
    """Finds the peak of memory while it is entered.

    It uses the kernel's and the allocator's high-water marks, and polls where there are none.
    """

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
        ram = _kernel_mark() if self._kernel_keeps_mark else 0
        allocated, reserved = device.peak() or (None, None)
        marks = Reading(ram, allocated, reserved)
        now = read(device)
        # The poller also writes `_latest`, so it is read and replaced in one statement.
        polled, self._latest = self._latest, now
        highest = higher(higher(polled, now), marks)
        self.peak = higher(self.peak, highest)
        device.restart_peak()
        reset_mark()
        if name:
            self.by_lap[name] = higher(self.by_lap.get(name, highest), highest)

    def _poll(self) -> None:
        while not self._done.wait(_POLL_INTERVAL_S):
            self._latest = higher(read(self._device), self._latest)


def higher(one: Reading, other: Reading) -> Reading:
    """Returns the larger of two readings, field by field."""

    def larger(a: int | None, b: int | None) -> int | None:
        return a if b is None else max(a or 0, b)

    return Reading(
        max(one.ram, other.ram),
        larger(one.allocated, other.allocated),
        larger(one.reserved, other.reserved),
    )


def reset_mark() -> bool:
    """Resets the kernel's high-water mark of RAM, and returns False if the system has none."""
    try:
        Path("/proc/self/clear_refs").write_text("5")
        return _kernel_mark() > 0
    except OSError:
        return False


def _kernel_mark() -> int:
    found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 if found else 0
