"""torch's profiler on the first steps: which operators the adapter adds, and the trace."""

import gzip
import json
import math
import os
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any
from urllib.parse import quote

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from adapterbench.experiment import Experiment
from adapterbench.experiment.paths import TEMPORARY, result_folder
from adapterbench.schema.messages import Note, Progress, Report
from adapterbench.stats.samples import BASE
from adapterbench.studies.explain.counting import Outline
from adapterbench.studies.explain.events import Profiled, Traced
from adapterbench.studies.explain.instrumentation import watching
from adapterbench.worker.passes.bench import Bench
from adapterbench.worker.passes.smoke_runs import run_briefly
from adapterbench.worker.process import collector_paused

# Below this many elements torch does not share a loop between threads, since it is over too soon.
_LARGE = 32_768
_ACTIVITIES = {"cuda": ProfilerActivity.CUDA, "xpu": ProfilerActivity.XPU}


@dataclass(frozen=True)
class _Call:
    """Calls that are equal do the same work, whichever arm makes them."""

    name: str
    shapes: str
    inside: bool


def profile_operators(bench: Bench, names: Sequence[str], outline: Outline, report: Report) -> None:
    report(Progress("profile"))
    if (kind := bench.device.kind) == "mps":
        why = "torch's profiler sees only how long it takes to queue an operator on MPS"
        report(Note(f"There is no verdict on arithmetic against dispatch, since {why}."))
    activities = [ProfilerActivity.CPU, *([_ACTIVITIES[kind]] if kind in _ACTIVITIES else [])]
    with collector_paused():
        with profile(activities=activities, record_shapes=True) as profiler:
            for request, phases in outline:
                for arm in bench.arms:
                    steps = [_title(arm.name, request.category, phase) for phase in phases]
                    copy = arm.copy()
                    with _Ranges(names, steps) as ranges, watching(copy.model, names, ranges):
                        run_briefly(copy, request, ranges.next_step)
            bench.device.synchronize()
        _export(profiler, bench.experiment, report)
        by_title = defaultdict(list)
        for event in profiler.events():
            if event.cpu_parent is None and event.device_type.name == "CPU":
                by_title[event.name].append(event)
    for request, phases in outline:
        for phase in dict.fromkeys(phases):
            ranges_by_arm = {
                a.name: by_title[_title(a.name, request.category, phase)] for a in bench.arms
            }
            on_device = kind in _ACTIVITIES
            report(_compare(request.category, phase, ranges_by_arm, set(names), on_device))


def _title(arm: str, category: str, phase: str) -> str:
    # The profiler writes names into its JSON unescaped.
    return f"{arm}: {quote(category, ' ,', errors='backslashreplace')}: {phase}"


class _Ranges(ExitStack):
    """Names each step, and each module within it, in the trace."""

    def __init__(self, names: Sequence[str], steps: Sequence[str]) -> None:
        super().__init__()
        self._names, self._steps = names, iter(steps)
        self._module = ExitStack()
        self.next_step()

    def enter(self, index: int, inputs: Any) -> None:
        self._module.enter_context(record_function(self._names[index]))

    def leave(self) -> None:
        self._module.close()

    def next_step(self, phase: str = "") -> None:
        self.leave()
        self.close()
        if title := next(self._steps, None):
            self.enter_context(record_function(title))


def _compare(
    category: str, phase: str, ranges: dict[str, list[Any]], modules: set[str], on_device: bool
) -> Profiled:
    """What both arms call cancels by count, so that its noise stays out of the times."""
    extra, times, base_calls = Counter[_Call](), defaultdict(list), 0
    steps = len(ranges[BASE])
    for arm, events in ranges.items():
        for event, inside in (call for step in events for call in _calls(step, modules, False)):
            call = _Call(event.name.removeprefix("aten::"), str(event.input_shapes), inside)
            extra[call] += -1 if arm == BASE else 1
            base_calls += arm == BASE
            whole = max(event.cpu_time_total, event.device_time_total if on_device else 0)
            times[call].append((whole / 1e6, _on_large_tensors(event, on_device) / 1e6))
    operators: dict[str, tuple[float, float]] = {}
    arithmetic = 0.0
    for call, count in extra.items():
        whole, large = (count / steps * median(column) for column in zip(*times[call], strict=True))
        calls, seconds = operators.get(call.name, (0.0, 0.0))
        operators[call.name] = calls + count / steps, seconds + whole
        arithmetic += large * call.inside
    small = [whole for pairs in times.values() for whole, large in pairs if not large]
    further = sum(count for call, count in extra.items() if call.inside) / steps
    calling = further * median(small or [0.0])
    return Profiled(category, phase, base_calls / steps, operators, arithmetic, calling)


def _calls(parent: Any, modules: set[str], inside: bool) -> Iterator[tuple[Any, bool]]:
    """The operators that Python called, without those that they call in turn."""
    for event in parent.cpu_children:
        if event.name in modules:
            yield from _calls(event, modules, True)
        elif "::" in event.name:
            yield event, inside
        else:
            yield from _calls(event, modules, inside)


def _on_large_tensors(event: Any, on_device: bool) -> float:
    """Microseconds."""
    self_time = 0.0
    if _elements(event.input_shapes) >= _LARGE and not _is_view(event.name):
        self_time = event.self_device_time_total if on_device else event.self_cpu_time_total
    return self_time + sum(_on_large_tensors(child, on_device) for child in event.cpu_children)


def _elements(shapes: Any) -> int:
    """Of the largest tensor. An operator may take a list of them."""
    if shapes and all(isinstance(size, int) for size in shapes):
        return int(math.prod(shapes))
    return max(map(_elements, shapes or ()), default=0)


@cache
def _is_view(name: str) -> bool:
    """One that copies after all, such as `to`, does so in an operator of its own."""
    operator = getattr(torch.ops.aten, name.removeprefix("aten::"), None)
    overloads = operator.overloads() if operator else ()
    return name == "aten::_unsafe_view" or any(getattr(operator, o).is_view for o in overloads)


def _export(profiler: Any, experiment: Experiment, report: Report) -> None:
    folder = result_folder(experiment.root, TEMPORARY)
    name = folder.relative_to(experiment.root) / f"{experiment.name}.trace.json.gz"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".trace-", dir=folder) as scratch:
            raw, packed = Path(scratch, "trace.json"), Path(scratch, "trace.json.gz")
            profiler.export_chrome_trace(str(raw))
            # The other keys name the host and its paths.
            events = json.loads(raw.read_bytes())["traceEvents"]
            packed.write_bytes(gzip.compress(json.dumps({"traceEvents": events}).encode(), 3))
            os.replace(packed, experiment.root / name)
    except (OSError, ValueError) as error:
        report(Note(f"The trace could not be written to {name} ({error}). The figures stand."))
    else:
        report(Traced(name.as_posix()))
