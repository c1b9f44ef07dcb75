"""Peak memory from a process for each arm, which loads that arm and nothing else.

Each is a fork of the worker, made before it has loaded anything, so no import is paid for twice.
"""

import ctypes
import multiprocessing
import os
import sys
from contextlib import suppress
from dataclasses import replace
from mmap import PAGESIZE
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

from adapterbench.experiment import Experiment
from adapterbench.experiment.arms import ArmSpec
from adapterbench.schema.generation import MemoryLog
from adapterbench.schema.messages import Event, Peak, Progress, Report
from adapterbench.worker.arms.quantizer import admit_bitsandbytes, import_what_peft_will
from adapterbench.worker.devices import select_device
from adapterbench.worker.passes.bench import set_up
from adapterbench.worker.passes.memory import countdown, measure_memory
from adapterbench.worker.process import is_worker, yield_to_parent

_PRESENT = 63


def measure_apart(experiment: Experiment, report: Report) -> list[Event]:
    """Peaks and memory logs. An arm that fails has none, and says why when it is built again."""
    admit_bitsandbytes(experiment)
    import_what_peft_will()
    specs = [spec for spec in experiment.arms if not spec.skipped]
    if not _may_fork(experiment) or any(spec.compiled for spec in specs):
        return []
    context, pages, found = multiprocessing.get_context("fork"), _library_pages(), list[Event]()
    for spec, left in zip(specs, countdown(len(specs)), strict=True):
        report(Progress("memory" if found else "load_model", left))
        reader, writer = context.Pipe(duplex=False)
        child = context.Process(target=_alone, args=(experiment, spec, pages, writer))
        child.start()
        writer.close()
        with reader, suppress(EOFError):
            found += reader.recv()
        child.join()
        if not found:
            break
    return found


def _may_fork(experiment: Experiment) -> bool:
    """A fork can use neither an accelerator, nor threads that torch had started before it."""
    with suppress(LookupError):
        on_cpu = select_device(experiment.settings.device).kind == "cpu"
        return on_cpu and sys.platform == "linux" and is_worker()
    return False


def _alone(experiment: Experiment, spec: ArmSpec, pages: list[int], parent: Connection) -> None:
    yield_to_parent()
    for page in pages:
        ctypes.string_at(page, 1)
    events: list[Event] = []
    only = replace(spec, optional=False)
    with set_up(experiment.changed(energy="off"), lambda event: None, only) as bench:
        measure_memory(bench.arms, bench.requests, bench.device, events.append)
    parent.send([event for event in events if isinstance(event, Peak | MemoryLog)])


def _library_pages() -> list[int]:
    """Those that importing has touched. A fork starts without them, and would seem smaller."""
    pages: list[int] = []
    with suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, access, *_, name = line.split(maxsplit=5)
            if access.startswith(b"r") and b".so" in name:
                first, last = (int(address, 16) // PAGESIZE for address in span.split(b"-"))
                entries = np.frombuffer(
                    os.pread(pagemap.fileno(), 8 * (last - first), 8 * first), "<u8"
                )
                pages += ((first + np.flatnonzero(entries >> _PRESENT)) * PAGESIZE).tolist()
    return pages
