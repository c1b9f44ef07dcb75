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

from adapterbench.commands.explain.counting import Outline
from adapterbench.commands.explain.events import Profiled, Traced
from adapterbench.commands.explain.instrumentation import watching
from adapterbench.engines.transformers.passes.bench import Bench
from adapterbench.engines.transformers.passes.untimed import run_briefly
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.paths import TEMPORARY, result_folder
from adapterbench.schema.events import Note, Progress, Report
from adapterbench.stats.samples import BASE
from adapterbench.worker.process import collector_paused

# A tensor counts as large from this many elements on. Below that, torch does not share a loop
# between threads, since it is over too soon.
_LARGE = 32_768
_ACTIVITIES = {"cuda": ProfilerActivity.CUDA, "xpu": ProfilerActivity.XPU}
_MICROSECONDS_PER_SECOND = 1e6


@dataclass(frozen=True)
class _Call:
    """A call of an operator. Calls that are equal do the same work, whichever arm makes them."""

    name: str
    shapes: str
    inside: bool
    """Whether it was made inside one of the instrumented modules."""


def profile_operators(bench: Bench, names: Sequence[str], outline: Outline, report: Report) -> None:
    report(Progress("profile"))
    kind = bench.device.kind
    if kind == "mps":
        why = "torch's profiler sees only how long it takes to queue an operator on MPS"
        report(Note(f"There is no verdict on arithmetic against dispatch, since {why}."))
    on_device = kind in _ACTIVITIES
    activities = [ProfilerActivity.CPU]
    if on_device:
        activities.append(_ACTIVITIES[kind])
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
            report(_compare(request.category, phase, ranges_by_arm, set(names), on_device))


def _title(arm: str, category: str, phase: str) -> str:
    # The profiler writes names into its JSON unescaped.
    return f"{arm}: {quote(category, ' ,', errors='backslashreplace')}: {phase}"


class _Ranges(ExitStack):
    """Names each step, and each module within it, in the trace."""

    def __init__(self, names: Sequence[str], steps: Sequence[str]) -> None:
        super().__init__()
        self._names = names
        self._steps = iter(steps)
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
    """Returns the calls that the adapter adds to a mean step, and their time.

    A call that both arms make cancels by count, so that its noise stays out of the times.
    """
    extra = Counter[_Call]()
    # Each call has its seconds in all, and its seconds on large tensors, for each time it was made.
    times: dict[_Call, list[tuple[float, float]]] = defaultdict(list)
    base_calls = 0
    steps = len(ranges[BASE])
    for arm, events in ranges.items():
        made = (call for step in events for call in _calls(step, modules, inside=False))
        for event, inside in made:
            name = event.name.removeprefix("aten::")
            call = _Call(name=name, shapes=str(event.input_shapes), inside=inside)
            if arm == BASE:
                extra[call] -= 1
                base_calls += 1
            else:
                extra[call] += 1
            whole = max(event.cpu_time_total, event.device_time_total if on_device else 0)
            large = _on_large_tensors(event, on_device)
            times[call].append((whole / _MICROSECONDS_PER_SECOND, large / _MICROSECONDS_PER_SECOND))
    operators: dict[str, tuple[float, float]] = {}
    arithmetic = 0.0
    for call, count in extra.items():
        per_step = count / steps
        whole_times, large_times = zip(*times[call], strict=True)
        calls, seconds = operators.get(call.name, (0.0, 0.0))
        operators[call.name] = calls + per_step, seconds + per_step * median(whole_times)
        if call.inside:
            arithmetic += per_step * median(large_times)
    small_call_times = [whole for pairs in times.values() for whole, large in pairs if not large]
    extra_calls_inside = sum(count for call, count in extra.items() if call.inside) / steps
    return Profiled(
        category=category,
        phase=phase,
        base_calls=base_calls / steps,
        operators=operators,
        arithmetic=arithmetic,
        calling=extra_calls_inside * median(small_call_times or [0.0]),
    )


def _calls(parent: Any, modules: set[str], inside: bool) -> Iterator[tuple[Any, bool]]:
    """Yields each operator that Python called, and whether that was inside one of the modules.

    The operators that those call in turn are left out.
    """
    for event in parent.cpu_children:
        if event.name in modules:
            yield from _calls(event, modules, inside=True)
        elif "::" in event.name:
            yield event, inside
        else:
            yield from _calls(event, modules, inside)


def _on_large_tensors(event: Any, on_device: bool) -> float:
    """Returns the microseconds that an operator and those below it spent on large tensors."""
    self_time = 0.0
    if _elements(event.input_shapes) >= _LARGE and not _is_view(event.name):
        self_time = event.self_device_time_total if on_device else event.self_cpu_time_total
    return self_time + sum(_on_large_tensors(child, on_device) for child in event.cpu_children)


def _elements(shapes: Any) -> int:
    """Returns the elements of the largest tensor. Shapes nest, since an input may be a list."""
    if shapes and all(isinstance(size, int) for size in shapes):
        return int(math.prod(shapes))
    return max(map(_elements, shapes or ()), default=0)


@cache
def _is_view(name: str) -> bool:
    """Returns whether the operator may give a view of its input.

    One that copies after all, such as `to`, does so in an operator of its own.
    """
    operator = getattr(torch.ops.aten, name.removeprefix("aten::"), None)
    overloads = operator.overloads() if operator else ()
    return name == "aten::_unsafe_view" or any(getattr(operator, o).is_view for o in overloads)


def _export(profiler: Any, experiment: Experiment, report: Report) -> None:
    """Writes the trace for Perfetto, and reports its path or why it could not be written."""
    folder = result_folder(experiment.root, TEMPORARY)
    name = folder.relative_to(experiment.root) / f"{experiment.name}.trace.json.gz"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".trace-", dir=folder) as scratch:
            raw = Path(scratch, "trace.json")
            packed = Path(scratch, "trace.json.gz")
            profiler.export_chrome_trace(str(raw))
            # Only the events are kept, since the other keys name the host and its paths.
            events = json.loads(raw.read_bytes())["traceEvents"]
            trace = json.dumps({"traceEvents": events}).encode()
            packed.write_bytes(gzip.compress(trace, compresslevel=3))
            os.replace(packed, experiment.root / name)
    except (OSError, ValueError) as error:
        report(Note(f"The trace could not be written to {name} ({error}). The figures stand."))
    else:
        report(Traced(name.as_posix()))
