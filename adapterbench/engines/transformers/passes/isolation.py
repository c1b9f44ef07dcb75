"""The memory pass: each arm's peak, from a process that holds that arm and nothing else.

Each process is a fork of the worker, made once the base is loaded, so that loading is paid for only
once. The first fork only waits, so that the timing can come first, and then forks again for each
arm. Where forks cannot be used, the arms are weighed in the worker itself.
"""

import ctypes
import math
import multiprocessing
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from mmap import PAGESIZE
from multiprocessing.connection import Connection
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from adapterbench.engines.transformers.arms.quantizer import (
    admit_bitsandbytes,
    import_what_peft_will,
)
from adapterbench.engines.transformers.passes.bench import Bench, Loaded, load_base, set_up
from adapterbench.engines.transformers.passes.highwater import Reading
from adapterbench.engines.transformers.passes.memory import measure_memory
from adapterbench.engines.transformers.passes.untimed import SkippedProducts
from adapterbench.engines.transformers.tensors import count_parameters
from adapterbench.experiment.arms import ArmSpec
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.events import Event, Forecast, MemoryRead, Peak, Progress, Report
from adapterbench.worker.devices import open_device, select_device
from adapterbench.worker.process import is_worker, leaving_no_holes, yield_to_parent
from adapterbench.worker.timing.countdown import countdown

# /proc/self/pagemap has an entry for each page, one bit of which says that the page is in RAM.
_PAGEMAP_ENTRY_BYTES = 8
_PAGE_PRESENT_BIT = 63
# The cache of this many tokens is far too small to show in a reading of RAM.
_FEW_TOKENS = 64
# Up to this many threads take too little memory to show. Forks may then run side by side on one
# thread each, which is quicker, since much of their work is Python's.
_FEW_THREADS = 4
# Building an arm may take this many times the memory of running it.
_BUILDING_FACTOR = 3


def load_with_scales(experiment: Experiment, report: Report) -> Loaded:
    """Loads the base, with the scales that weigh each arm in a fork if forks can be used."""
    admit_bitsandbytes(experiment)
    import_what_peft_will()
    specs = [spec for spec in experiment.arms if not spec.skipped]
    if not _may_fork(experiment) or any(spec.compiled for spec in specs):
        return load_base(experiment, report)
    # Quantizing frees a full-size copy of each layer, between the packed weights that stay.
    tidily = leaving_no_holes() if experiment.settings.quantized else nullcontext()
    # OpenMP hangs in a fork of a thread that has used it.
    with ThreadPoolExecutor(1) as aside, tidily:
        loaded = aside.submit(load_base, experiment, report).result()
    # The number of threads that was set during the loading held only for that thread.
    device = open_device("cpu", experiment.settings.num_threads)
    scales = _Forks(loaded, specs)
    base_bytes = count_parameters(loaded.workload.model.parameters()) * torch.float32.itemsize
    if device.free_bytes() < (len(specs) + _BUILDING_FACTOR) * base_bytes:
        # Later, a fork might not fit beside the arms that this process has built.
        scales.weigh(at_once=1, report=report)
    return replace(loaded, scales=scales)


class _Forks:
    """The `Scales` that keep a fork of the worker as it was when it had only loaded the base."""

    def __init__(self, loaded: Loaded, specs: Sequence[ArmSpec]) -> None:
        self._count = len(specs)
        self._device = loaded.workload.device
        self._found: list[Event] | None = None
        context = multiprocessing.get_context("fork")
        self._pipe, its_end = context.Pipe()
        arguments = (loaded, specs, _library_pages(), its_end)
        self._keeper = context.Process(target=_fork_when_asked, args=arguments)
        self._keeper.start()
        its_end.close()

    def read(self, process_peak: Reading, report: Report) -> Sequence[Event]:
        if self._found is not None:
            return self._found
        threads = torch.get_num_threads()
        fitting = self._device.free_bytes() // (_BUILDING_FACTOR * max(process_peak.ram, 1))
        # One more than the cores keeps them busy, and lets the three arms of a run go together.
        at_once = min(threads + 1, fitting) if 1 < threads <= _FEW_THREADS else 1
        return self.weigh(max(at_once, 1), report)

    def weigh(self, at_once: int, report: Report) -> Sequence[Event]:
        self._found = []
        with self._pipe, suppress(EOFError, OSError):
            self._pipe.send(at_once)
            for left in countdown(math.ceil(self._count / at_once)):
                report(Progress("memory", left))
                self._found += self._pipe.recv()
        self._keeper.join()
        return self._found


def _fork_when_asked(
    loaded: Loaded, specs: Sequence[ArmSpec], pages: list[int], worker: Connection
) -> None:
    """Waits to be told how many forks may run at once, and sends the events of each such batch."""
    yield_to_parent()
    at_once = worker.recv()
    if at_once > 1:
        torch.set_num_threads(1)
    context = multiprocessing.get_context("fork")
    for start in range(0, len(specs), at_once):
        running = []
        for spec in specs[start : start + at_once]:
            reader, writer = context.Pipe(duplex=False)
            child = context.Process(target=_weigh_in_fork, args=(loaded, spec, pages, writer))
            child.start()
            writer.close()
            running.append((child, reader))
        found: list[Event] = []
        for child, reader in running:
            with reader, suppress(EOFError):
                found += reader.recv()
            child.join()
        worker.send(found)


def weigh_arms(bench: Bench, report: Report) -> None:
    """Reports each arm's peak memory.

    Unless every arm could be weighed in a process of its own, all are weighed in this one, which
    also warms them up once.
    """
    process_peak = bench.history.process_peak
    events = bench.scales.read(process_peak, report) if bench.scales else ()
    weighed = {event.arm for event in events if isinstance(event, Peak)}
    if all(arm.name in weighed for arm in bench.arms):
        process_ram, _, _ = process_peak.in_mib()
        for event in events:
            if isinstance(event, Peak):
                event = replace(event, process_ram=process_ram, alone=True)
            report(event)
        return
    round_s = measure_memory(bench.arms, bench.requests, bench.device, report)
    if not bench.scales:
        report(Forecast(round_s))
        bench.history.warm_up_runs += 1


def _may_fork(experiment: Experiment) -> bool:
    """Says whether this is a Linux worker on the CPU. A fork cannot use an accelerator."""
    with suppress(LookupError):
        on_cpu = select_device(experiment.settings.device).kind == "cpu"
        return on_cpu and sys.platform == "linux" and is_worker()
    return False


def _weigh_in_fork(loaded: Loaded, spec: ArmSpec, pages: list[int], parent: Connection) -> None:
    """Builds one arm, and sends the parent its memory events."""
    yield_to_parent()
    for page in pages:
        ctypes.string_at(page, 1)
    events: list[Event] = []
    only = replace(spec, optional=False)
    workload = loaded.workload
    # No arm takes turns here, so no step is cut into slices.
    workload.experiment = workload.experiment.changed(pairing="run")
    building = set_up(workload.experiment, lambda event: None, only=only, loaded=loaded)
    with ExitStack() as stack:
        with leaving_no_holes():
            bench = stack.enter_context(building)
        requests = {
            name: [workload.shortened(r) if r.load.delivers <= _FEW_TOKENS else r for r in group]
            for name, group in bench.requests.items()
        }
        with patch("torch.nn.functional.linear", SkippedProducts()):
            measure_memory(bench.arms, requests, bench.device, events.append)
    parent.send([event for event in events if isinstance(event, Peak | MemoryRead)])


def _library_pages() -> list[int]:
    """Returns the addresses of the shared libraries' pages that importing has touched.

    A fork starts without them, and would seem smaller unless it touched them too.
    """
    pages: list[int] = []
    with suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, access, *_, name = line.split(maxsplit=5)
            if access.startswith(b"r") and b".so" in name:
                start, end = span.split(b"-")
                first = int(start, 16) // PAGESIZE
                last = int(end, 16) // PAGESIZE
                size = _PAGEMAP_ENTRY_BYTES * (last - first)
                offset = _PAGEMAP_ENTRY_BYTES * first
                entries = np.frombuffer(os.pread(pagemap.fileno(), size, offset), "<u8")
                present = first + np.flatnonzero(entries >> _PAGE_PRESENT_BIT)
                pages += (present * PAGESIZE).tolist()
    return pages
