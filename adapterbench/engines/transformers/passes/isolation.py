"""The memory pass: each arm's peak, from a process that holds that arm and nothing else.

Each process is a fork of the worker, made once the base is loaded, so that loading is paid for only
once. Where forks cannot be used, the arms are weighed in the worker itself.
"""

import ctypes
import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from mmap import PAGESIZE
from multiprocessing.connection import Connection
from pathlib import Path
from unittest.mock import patch

import numpy as np

from adapterbench.engines.transformers.arms.quantizer import (
    admit_bitsandbytes,
    import_what_peft_will,
)
from adapterbench.engines.transformers.passes.bench import Bench, Loaded, load_base, set_up
from adapterbench.engines.transformers.passes.highwater import HighWater
from adapterbench.engines.transformers.passes.memory import measure_memory
from adapterbench.engines.transformers.passes.timing import warm_up_briefly
from adapterbench.engines.transformers.passes.untimed import SkippedProducts
from adapterbench.experiment.arms import ArmSpec
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.events import Event, Forecast, MemoryRead, Peak, Progress, Report
from adapterbench.worker.devices import open_device, select_device
from adapterbench.worker.process import is_worker, yield_to_parent
from adapterbench.worker.timing.countdown import countdown

# /proc/self/pagemap has an entry for each page, one bit of which says that the page is in RAM.
_PAGEMAP_ENTRY_BYTES = 8
_PAGE_PRESENT_BIT = 63
# The cache of this many tokens is far too small to show in a reading of RAM.
_FEW_TOKENS = 64


def load_and_weigh(experiment: Experiment, report: Report) -> Loaded:
    """Loads the base, and returns it with the peaks and memory logs from a fork for each arm.

    There are no such events where forks cannot be used. An arm that fails has none either, and says
    why when it is built again.
    """
    admit_bitsandbytes(experiment)
    import_what_peft_will()
    specs = [spec for spec in experiment.arms if not spec.skipped]
    if not _may_fork(experiment) or any(spec.compiled for spec in specs):
        return load_base(experiment, report)
    # OpenMP hangs in a fork of a thread that has used it.
    with ThreadPoolExecutor(1) as aside:
        loaded = aside.submit(load_base, experiment, report).result()
    # The number of threads that was set during the loading held only for that thread.
    open_device("cpu", experiment.settings.num_threads)
    context = multiprocessing.get_context("fork")
    pages = _library_pages()
    found: list[Event] = []
    forecast = None
    for spec, left in zip(specs, countdown(len(specs)), strict=True):
        report(Progress("memory", left))
        reader, writer = context.Pipe(duplex=False)
        child = context.Process(target=_weigh_in_fork, args=(loaded, spec, pages, writer))
        child.start()
        writer.close()
        with reader, suppress(EOFError):
            events, seconds = reader.recv()
            found += events
            if not forecast:
                forecast = Forecast(len(specs) * seconds)
                report(forecast)
        child.join()
        if not found:
            break
    return replace(loaded, weighed_apart=found)


def weigh_arms(bench: Bench, report: Report) -> None:
    """Reports each arm's peak memory, which also warms the arms up once.

    Unless every arm was weighed in a process of its own, all are weighed in this one.
    """
    weighed = {event.arm for event in bench.weighed_apart if isinstance(event, Peak)}
    if all(arm.name in weighed for arm in bench.arms):
        with HighWater(bench.device) as water:
            warm_up_briefly(bench, report)
        process_ram, _, _ = water.peak.in_mib()
        for event in bench.weighed_apart:
            if isinstance(event, Peak):
                event = replace(event, process_ram=process_ram, alone=True)
            report(event)
    else:
        round_s = measure_memory(bench.arms, bench.requests, bench.device, report)
        report(Forecast(round_s))
    bench.history.warm_up_runs += 1


def _may_fork(experiment: Experiment) -> bool:
    """Says whether this is a Linux worker on the CPU. A fork cannot use an accelerator."""
    with suppress(LookupError):
        on_cpu = select_device(experiment.settings.device).kind == "cpu"
        return on_cpu and sys.platform == "linux" and is_worker()
    return False


def _weigh_in_fork(loaded: Loaded, spec: ArmSpec, pages: list[int], parent: Connection) -> None:
    """Builds one arm, and sends the parent its memory events and the seconds of a full run."""
    yield_to_parent()
    for page in pages:
        ctypes.string_at(page, 1)
    events: list[Event] = []
    products = SkippedProducts()
    only = replace(spec, optional=False)
    workload = loaded.workload
    with set_up(workload.experiment, lambda event: None, only=only, loaded=loaded) as bench:
        requests = {
            name: [workload.shortened(r) if r.load.delivers <= _FEW_TOKENS else r for r in group]
            for name, group in bench.requests.items()
        }
        with patch("torch.nn.functional.linear", products):
            seconds = measure_memory(bench.arms, requests, bench.device, events.append)
    weighed = [event for event in events if isinstance(event, Peak | MemoryRead)]
    parent.send((weighed, seconds + products.saved_s))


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
