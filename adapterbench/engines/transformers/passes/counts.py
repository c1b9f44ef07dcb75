"""Counts of a step's work. Unlike its time, they do not depend on the machine's speed."""

from collections import Counter

import torch

from adapterbench.engines.transformers.arms import Arm
from adapterbench.engines.transformers.arms.refusals import Unavailable
from adapterbench.engines.transformers.operators import Operation, Watching
from adapterbench.engines.transformers.passes.bench import Bench
from adapterbench.engines.transformers.passes.untimed import run_briefly
from adapterbench.engines.transformers.tensors import text_config
from adapterbench.errors import first_line
from adapterbench.schema.events import Note, Progress, Report, WorkCounted
from adapterbench.schema.generation import StepCounts
from adapterbench.worker.timing.turns import smallest


class StepCounter:
    """Adds up the operators, FLOPs and allocated bytes of each step."""

    def __init__(self) -> None:
        self.by_phase: dict[str, StepCounts] = {}
        """The counts of each phase's latest step."""
        self._totals = Counter[str]()

    def note(self, operation: Operation) -> None:
        self._totals["operators"] += 1
        self._totals["flops"] += operation.flops
        self._totals["allocated_bytes"] += sum(tensor.nbytes for tensor in operation.allocated)

    def end_step(self, phase: str) -> None:
        self.by_phase[phase] = StepCounts(**self._totals)
        self._totals.clear()


def count_steps(bench: Bench, report: Report) -> None:
    """Reports each arm's counts, and notes on the bench which arms do the base's work."""
    report(Progress("counting"))
    try:
        counted = {arm.name: _count(arm, bench) for arm in bench.arms}
    except Exception as error:
        report(
            Note(f"The work of a step could not be counted: {first_line(error)} The times stand.")
        )
        return
    for name, counts in counted.items():
        report(WorkCounted(name, counts))
    of_the_base = counted[bench.arms[0].name]
    bench.history.like_the_base = [name for name in counted if counted[name] == of_the_base]


def _count(arm: Arm, bench: Bench) -> dict[str, StepCounts]:
    if getattr(text_config(arm.model), "_attn_implementation", None) == "flex_attention":
        raise Unavailable("flex_attention is compiled, and shows no operators.")
    copy = arm.copy()
    counter = StepCounter()
    with torch.compiler.set_stance("force_eager"), Watching(counter.note):
        run_briefly(copy, smallest(bench.requests), counter.end_step)
    return counter.by_phase
