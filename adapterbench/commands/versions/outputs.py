"""Do both copies of PEFT give the same output for the same weights?"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from adapterbench.commands.versions.events import OutputsCompared, Unmergeable
from adapterbench.commands.versions.sides import Side
from adapterbench.commands.versions.widening import can_widen, is_coarse, widened, without_equality
from adapterbench.engines.transformers.arms import Arm
from adapterbench.engines.transformers.arms.merging import merged
from adapterbench.engines.transformers.arms.refusals import why_not
from adapterbench.engines.transformers.arms.sharing import derive, shared_copy
from adapterbench.engines.transformers.passes.bench import Bench
from adapterbench.engines.transformers.passes.gaps import Gap, while_alike
from adapterbench.schema.events import Note, Progress, Report
from adapterbench.schema.sections import OutputDifference
from adapterbench.worker.timing.turns import smallest

Rows = Callable[[nn.Module], Tensor]
"""Runs a model on one input, and returns the output to compare, such as its rows of logits."""


def merge_each(bench: Bench, sides: Sequence[Side], report: Report) -> list[Arm]:
    """Returns the merged arm of each side, or an empty list unless both sides can merge."""
    arms = []
    for side, arm in zip(sides, bench.arms, strict=True):
        assert arm.adapted
        with side.active():
            try:
                arms.append(replace(arm, model=merged(arm.adapted, bench.workload).eval()))
            except Exception as error:
                report(Unmergeable(arm.name, why_not(error)))
    return arms if len(arms) == len(sides) else []


def compare_sides(
    bench: Bench,
    sides: Sequence[Side],
    merged_arms: Sequence[Arm],
    examples: Sequence[Any],
    report: Report,
) -> None:
    """Reports how the two sides' outputs differ: unmerged, merged and while generating.

    It warns if the comparison proves little, because the adapter has no effect or the old output is
    not finite.
    """
    workload = bench.workload

    def rows_by_side(arms: Sequence[Arm], rows: Rows) -> list[Tensor]:
        report(Progress("quality"))
        found = []
        for side, arm in zip(sides, arms, strict=False):
            with side.blamed():
                arm.activate()
                # Some methods sample at inference.
                torch.manual_seed(bench.experiment.settings.seed)
                found.append(rows(arm.model))
        return found

    def difference(pairs: Iterable[Sequence[Tensor]], in_float32: bool = False) -> OutputDifference:
        gap = Gap(workload, in_float32)
        finite = True
        same_shapes = True
        for old, new in pairs:
            if old.isnan().any():
                finite = False
            if old.shape != new.shape:
                same_shapes = False
            if same_shapes:
                gap.add(new, old)
        if not finite:
            return OutputDifference()
        found = gap.difference()
        return found.model_copy(update={"unchanged": same_shapes and bool(found.unchanged)})

    reads: list[Rows] = [partial(_predict, bench, example) for example in examples]
    forms = {"unmerged": bench.arms, "merged": merged_arms}
    found = {
        form: difference(rows_by_side(arms, read) for read in reads)
        for form, arms in forms.items()
        if arms
    }
    if workload.unit == "tokens":
        request = smallest(bench.requests)
        steps = rows_by_side(bench.arms, lambda model: workload.by_sample(model, request)[0])
        found["generating"] = difference([while_alike(*steps)])
    if is_coarse(workload) and can_widen(workload):
        merges = bool(merged_arms) and not bench.experiment.settings.quantized
        widened_forms = ["unmerged", "merged"] if merges else ["unmerged"]
        for form in widened_forms:
            merge = form == "merged"
            read = partial(_predict_in_float32, bench, examples[0], merge)
            exact = difference([rows_by_side(bench.arms, read)], in_float32=True)
            if found[form].unchanged and not exact.unchanged:
                found[form] = exact
    elif is_coarse(workload):
        found = without_equality(found, report)
    report(OutputsCompared(found))

    # Equal outputs prove something only if the adapter moves the base's output.
    [adapted] = rows_by_side(bench.arms[:1], reads[0])
    effect = Gap(workload)
    sides[0].copies.activate(None)
    # bitsandbytes repacks the weights of a model that it runs, so this runs a copy.
    effect.add(adapted, reads[0](shared_copy(workload.model)))
    unchanged = effect.difference().unchanged
    if unchanged is None:
        report(Note("The old PEFT's output is not finite, so outputs cannot be compared."))
    elif unchanged:
        report(
            Note("The adapter leaves the base's output as it is, so equal outputs prove little.")
        )


def _predict(bench: Bench, example: Any, model: nn.Module) -> Tensor:
    return bench.workload.predict(model, example)


def _predict_in_float32(bench: Bench, example: Any, merge: bool, model: nn.Module) -> Tensor:
    def change(copy: nn.Module) -> nn.Module:
        wide: nn.Module = widened(copy).merge_and_unload() if merge else widened(copy)
        return wide.eval()

    return _predict(bench, example, derive(model, change))
