"""Peak memory from a process for each arm, which holds that arm and nothing else.

Each is a fork of the worker, made once the base is loaded, so that is paid for only once.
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

from adapterbench.experiment import Experiment
from adapterbench.experiment.arms import ArmSpec
from adapterbench.schema.messages import Event, Forecast, MemoryRead, Peak, Progress, Report
from adapterbench.worker.arms.quantizer import admit_bitsandbytes, import_what_peft_will
from adapterbench.worker.devices import open_device, select_device
from adapterbench.worker.passes.bench import Loaded, load_base, set_up
from adapterbench.worker.passes.memory import measure_memory
from adapterbench.worker.passes.skipped_products import SkippedProducts
from adapterbench.worker.process import is_worker, yield_to_parent
from adapterbench.worker.timing.countdown import countdown

_PRESENT = 63
# The cache of this many tokens is far below what RAM can be read to.
_FEW_TOKENS = 64


def load_and_weigh(experiment: Experiment, report: Report) -> tuple[Loaded, list[Event]]:
    """Also peaks and memory logs. An arm that fails has none, and says why when built again."""
    admit_bitsandbytes(experiment)
    import_what_peft_will()
    specs = [spec for spec in experiment.arms if not spec.skipped]
    if not _may_fork(experiment) or any(spec.compiled for spec in specs):
        return load_base(experiment, report), []
    # OpenMP hangs in a fork of a thread that has used it.
    with ThreadPoolExecutor(1) as aside:
        loaded = aside.submit(load_base, experiment, report).result()
    # That thread's count of threads was its own.
    open_device("cpu", experiment.settings.num_threads)
    context, pages, found = multiprocessing.get_context("fork"), _library_pages(), list[Event]()
    forecast = None
    for spec, left in zip(specs, countdown(len(specs)), strict=True):
        report(Progress("memory", left))
        reader, writer = context.Pipe(duplex=False)
        child = context.Process(target=_alone, args=(loaded, spec, pages, writer))
        child.start()
        writer.close()
        with reader, suppress(EOFError):
            events, seconds = reader.recv()
            found += events
            if not forecast:
                report(forecast := Forecast(len(specs) * seconds))
        child.join()
        if not found:
            break
    return loaded, found


def _may_fork(experiment: Experiment) -> bool:
    """A fork cannot use an accelerator."""
    with suppress(LookupError):
        on_cpu = select_device(experiment.settings.device).kind == "cpu"
        return on_cpu and sys.platform == "linux" and is_worker()
    return False


def _alone(loaded: Loaded, spec: ArmSpec, pages: list[int], parent: Connection) -> None:
    yield_to_parent()
    for page in pages:
        ctypes.string_at(page, 1)
    events: list[Event] = []
    products = SkippedProducts()
    only = replace(spec, optional=False)
    workload = loaded.workload
    with set_up(workload.experiment, lambda event: None, only, loaded) as bench:
        requests = {
            name: [workload.shortened(r) if r.load.delivers <= _FEW_TOKENS else r for r in group]
            for name, group in bench.requests.items()
        }
        with patch("torch.nn.functional.linear", products):
            seconds = measure_memory(bench.arms, requests, bench.device, events.append)
    weighed = [event for event in events if isinstance(event, Peak | MemoryRead)]
    parent.send((weighed, seconds + products.saved_s))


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
