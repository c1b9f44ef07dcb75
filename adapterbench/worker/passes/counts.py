"""Counts of a step's work. Unlike its time, they do not depend on the machine's speed."""

from collections import Counter

import torch

from adapterbench.schema.generation import StepCounts
from adapterbench.schema.messages import Progress, Report, WorkCounted
from adapterbench.worker.operators import Operation, Watching
from adapterbench.worker.passes.bench import Bench
from adapterbench.worker.passes.smoke_runs import run_briefly
from adapterbench.worker.timing.turns import smallest


class StepCounter:
    def __init__(self) -> None:
        self.by_phase: dict[str, StepCounts] = {}
        """The latest step of each."""
        self._totals = Counter[str]()

    def note(self, operation: Operation) -> None:
        self._totals["operators"] += 1
        self._totals["flops"] += operation.flops
        self._totals["allocated_bytes"] += sum(tensor.nbytes for tensor in operation.allocated)

    def end_step(self, phase: str) -> None:
        self.by_phase[phase] = StepCounts(**self._totals)
        self._totals.clear()


def count_steps(bench: Bench, report: Report) -> set[str]:
    """Returns the arms whose steps count the same as the first arm's."""
    report(Progress("counting"))
    counted = {}
    for arm in bench.arms:
        copy, counter = arm.copy(), StepCounter()
        with torch.compiler.set_stance("force_eager"), Watching(counter.note):
            run_briefly(copy, smallest(bench.requests), counter.end_step)
        report(WorkCounted(arm.name, counter.by_phase))
        counted[arm.name] = counter.by_phase
    return {name for name, counts in counted.items() if counts == counted[bench.arms[0].name]}
