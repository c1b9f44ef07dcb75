"""Runs whose time does not count, and the shortcuts that make them cheap.

A smoke run shows that an optional arm works at all, and one that fails is skipped. A rehearsal runs
a request just before it is timed, to warm the caches. Runs that only score or weigh may use faster
matrix products.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from unittest.mock import patch

import torch
from torch import Tensor, nn

from adapterbench.engines.transformers.arms import Arm
from adapterbench.engines.transformers.arms.refusals import Unavailable, why_not
from adapterbench.engines.transformers.tasks.interface import Workload
from adapterbench.engines.transformers.tensors import size_in_bytes, tensors_of
from adapterbench.errors import first_line, is_out_of_memory
from adapterbench.experiment.arms import ArmSpec
from adapterbench.schema.events import OutOfMemory, Report, SizeMeasured, Skipped
from adapterbench.stats.samples import Steps
from adapterbench.worker.timing.in_process import InProcess, Job
from adapterbench.worker.timing.turns import (
    AfterEachStep,
    Request,
    StepCallbacks,
    StopRun,
    smallest,
)

_INT_MM = torch._int_mm
# A sum of this many products of 8-bit numbers is exact in float32.
_EXACT_TERMS = 2**24 // 128**2
# `run_briefly` stops once a phase has had this many steps.
_STEPS_OF_ONE_PHASE = 2
# A generation that takes fewer seconds than this is rehearsed every time.
BRIEF_S = 0.15
# `SkippedProducts` skips no product below these sizes. Those cost little, and may decide what runs
# next, as a router of experts does.
_LEAST_WEIGHTS = 2**16
_LEAST_ROWS = 32


@contextmanager
def untimed() -> Iterator[None]:
    """Runs the body uncompiled, and with a faster 8-bit product that gives the same result."""
    # These calls have other shapes than the timed ones, and would compile again.
    with torch.compiler.set_stance("force_eager"), patch("torch._int_mm", _int8_product):
        yield


def _int8_product(rows: Tensor, weights: Tensor) -> Tensor:
    """Returns the same integers as `torch._int_mm`, but computes them in float32 on a CPU.

    torch's own kernel takes 50 times as long on a CPU without VNNI.
    """
    if rows.device.type != "cpu" or len(rows) == 1:
        return _INT_MM(rows, weights)
    pieces = zip(rows.split(_EXACT_TERMS, 1), weights.split(_EXACT_TERMS), strict=True)
    first, *others = (torch.mm(left.float(), right.float()).int() for left, right in pieces)
    return sum(others, first)


class SkippedProducts:
    """Stands in for `torch.nn.functional.linear` where only memory counts, and saves its time.

    A layer's product needs the same memory whatever its values. So a large product is computed once
    for each shape, which leaves the library's scratch space behind, and is then only allocated and
    written.
    """

    def __init__(self) -> None:
        self._linear = nn.functional.linear
        self._computed: set[tuple[object, ...]] = set()
        self._read: set[int] = set()

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        is_plain = type(weight) in (Tensor, nn.Parameter) and weight.dtype == input.dtype
        rows = math.prod(input.shape[:-1])
        if not is_plain or weight.numel() < _LEAST_WEIGHTS or rows < _LEAST_ROWS:
            return self._linear(input, weight, bias)
        shape = (input.shape, weight.shape, weight.dtype)
        if shape not in self._computed:
            self._computed.add(shape)
            return self._linear(input, weight, bias)
        # Weights that are mapped from their file take memory only once they are read.
        if weight.data_ptr() not in self._read:
            self._read.add(weight.data_ptr())
            weight.amax()
        return torch.full((*input.shape[:-1], len(weight)), 0.01, dtype=input.dtype)


def run_briefly(
    arm: Arm, request: Request, after_step: Callable[[str], None] = lambda phase: None
) -> None:
    """Runs a request until a phase has repeated.

    That leaves the model in mid-call, so pass a copy of the arm.
    """
    steps = Counter[str]()

    def count(phase: str) -> bool:
        after_step(phase)
        steps[phase] += 1
        return steps[phase] == _STEPS_OF_ONE_PHASE

    with suppress(StopRun):
        arm.job(request)(AfterEachStep(count))


@contextmanager
def skipping(spec: ArmSpec, report: Report, is_alone: bool = False) -> Iterator[None]:
    """Reports an arm that fails in the body as skipped, unless its failure must end the run."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) and (spec.optional or spec.transform) and not is_alone:
            why = f"it does not fit in memory beside the other models ({first_line(error)})"
            report(OutOfMemory(spec.name, why))
        elif spec.optional or isinstance(error, Unavailable):
            report(Skipped(spec.name, why_not(error)))
        else:
            raise


def admit(arm: Arm, workload: Workload, report: Report) -> Arm:
    """Makes an arm ready to be timed. An optional one must first survive a smoke run."""
    # PEFT leaves modules in training mode, where dropout would be timed. And torch picks some
    # kernels by whether a weight wants a gradient, even where none is recorded.
    arm.model.eval().requires_grad_(False)
    if arm.spec.optional and not workload.experiment.trains:
        with torch.no_grad(), untimed():
            requests = workload.requests([workload.model, arm.model], lambda event: None)
            run_briefly(arm.copy(), smallest(requests))
    report(SizeMeasured(arm.name, size_in_bytes(tensors_of(arm.model))))
    return arm


@dataclass
class Rehearsals:
    """Runs a request untimed just before it is timed, where a cold start would show."""

    seconds: float = 0.0
    """The time that rehearsals have taken so far, which does not count against the budget."""
    last_run: dict[str, dict[str, Steps]] = field(default_factory=dict)
    """The first arm's times by phase, in the latest generation of each category."""
    _seen: set[tuple[str, str, int]] = field(default_factory=set)
    """Each arm, category and prompt that has run in the lockstep."""

    def run_where_needed(self, jobs: Mapping[str, Job], request: Request, timer: InProcess) -> None:
        """Runs each arm's job once, untimed, if it needs a rehearsal."""
        for arm, job in jobs.items():
            key = arm, request.category, request.index
            # An accelerator plans its kernels for each new shape. The first arm would pay for all.
            is_new_to_the_card = timer.device.kind != "cpu" and key not in self._seen
            self._seen.add(key)
            if is_new_to_the_card or self._is_brief(request.category):
                started = timer.clock()
                job(StepCallbacks())
                timer.device.synchronize()
                self.seconds += timer.clock() - started

    def _is_brief(self, category: str) -> bool:
        """Says whether a generation is so short that cold caches would show in its time.

        Copying the arms leaves the caches cold, which costs about a millisecond.
        """
        phases = self.last_run.get(category)
        if not phases:
            return False
        return sum(sum(step) for steps in phases.values() for step in steps) < BRIEF_S
