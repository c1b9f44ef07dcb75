"""Counts the work of a step: FLOPs, bytes, casts, and what is computed from weights alone."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from adapterbench.commands.explain.events import Counted, Shape
from adapterbench.commands.explain.instrumentation import watching
from adapterbench.engines.transformers.arms import Arm
from adapterbench.engines.transformers.operators import Operation, Watching
from adapterbench.engines.transformers.passes.bench import Bench
from adapterbench.engines.transformers.passes.untimed import run_briefly
from adapterbench.engines.transformers.tensors import Address, storage_of
from adapterbench.schema.events import Progress, Report
from adapterbench.worker.timing.turns import Request

aten = torch.ops.aten
# These read no more of their table than they return.
_LOOKUPS = (aten.embedding, aten.index, aten.index_select, aten.gather)
_ALLOCATIONS = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty)

Outline = list[tuple[Request, list[str]]]
"""The input that stands for each category, and the phases of its first steps."""


@dataclass
class _Step:
    phase: str = ""
    totals: Counter[str] = field(default_factory=Counter)
    casts: Counter[str] = field(default_factory=Counter)
    rebuilt: Counter[Shape] = field(default_factory=Counter)
    """The shapes of the tensors that were computed from weights alone."""


def count_work(bench: Bench, names: Sequence[str], report: Report) -> Outline:
    """Reports the work of a mean step in each phase, on each category's input of median size.

    The bench's arms must be the base and the adapter. `names` are the modules to watch.
    """
    outline: Outline = []
    stage_of = {phase: stage for stage, parts in bench.workload.stages.items() for phase in parts}
    for group in bench.requests.values():
        report(Progress("profile"))
        request = sorted(group, key=lambda request: request.size)[len(group) // 2]
        base, adapter = (_first_steps(arm, request, names) for arm in bench.arms)
        phases = [step.phase for step in base]
        outline.append((request, phases))
        for phase, steps in Counter(phases).items():
            plain = _sum(base, phase)
            adapted = _sum(adapter, phase)
            report(
                Counted(
                    category=request.category,
                    phase=phase,
                    volume=request.load.volumes[stage_of[phase]],
                    base={key: count / steps for key, count in plain.totals.items()},
                    extra={
                        key: (adapted.totals[key] - plain.totals[key]) / steps
                        for key in [*adapted.totals, *plain.totals]
                    },
                    casts={
                        key: count / steps for key, count in (adapted.casts - plain.casts).items()
                    },
                    largest_rebuilt=max(
                        adapted.rebuilt - plain.rebuilt, key=math.prod, default=None
                    ),
                )
            )
    return outline


def _first_steps(arm: Arm, request: Request, names: Sequence[str]) -> list[_Step]:
    arm = arm.copy()
    ledger = _Ledger()
    with watching(arm.model, names, ledger), Watching(ledger.note):
        run_briefly(arm, request, ledger.end_step)
    return ledger.steps


def _sum(steps: Iterable[_Step], phase: str) -> _Step:
    total = _Step(phase)
    for step in steps:
        if step.phase == phase:
            total.totals += step.totals
            total.casts += step.casts
            total.rebuilt += step.rebuilt
    return total


class _Ledger:
    """Adds up the work of each step, one operator at a time.

    Inside a watched module it tracks which tensors depend on the module's input. Any other is
    the same in every step, and counts as rebuilt.
    """

    def __init__(self) -> None:
        self._step = _Step()
        self._from_input: set[Address | None] | None = None
        self.steps: list[_Step] = []

    def enter(self, index: int, inputs: Any) -> None:
        self._from_input = set(map(storage_of, _tensors(inputs)))

    def leave(self) -> None:
        self._from_input = None

    def end_step(self, phase: str) -> None:
        self.steps.append(replace(self._step, phase=phase))
        self._step = _Step()

    def note(self, operation: Operation) -> None:
        func, read, written, _ = operation
        flops = operation.flops
        sources = set(map(storage_of, read))
        targets = set(map(storage_of, written))
        is_view = not func._schema.is_mutable and targets <= sources and None not in targets
        if is_view:
            return
        step = self._step
        kind = func.overloadpacket
        does_work = kind not in _ALLOCATIONS
        if does_work:
            step.totals["flops"] += flops
            step.totals["bytes"] += _size(written if kind in _LOOKUPS else read) + _size(written)
        if kind in (aten._to_copy, aten.copy_) and read[-1].dtype != written[0].dtype:
            step.totals["casts"] += 1
            step.casts[f"{read[-1].dtype} to {written[0].dtype}".replace("torch.", "")] += 1
        if self._from_input is not None:
            if sources & self._from_input:
                self._from_input |= targets
            else:
                # The allocator hands out the place of a freed tensor again.
                self._from_input -= targets
                if does_work:
                    step.totals.update(rebuilt_flops=flops, rebuilt_bytes=_size(written))
                    step.rebuilt.update(tuple(tensor.shape) for tensor in written)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(_elements(tensor) * tensor.element_size() for tensor in tensors)


def _elements(tensor: Tensor) -> int:
    if tensor.layout != torch.strided:
        return tensor._nnz()
    # A dimension that was only expanded takes no memory.
    dimensions = zip(tensor.shape, tensor.stride(), strict=True)
    return math.prod(size for size, stride in dimensions if stride != 0 or size == 0)
