"""A training step under two copies of PEFT: its loss, gradients, memory and time."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from adapterbench.commands.versions.events import Order, OutputsCompared, SideWeighed
from adapterbench.commands.versions.sides import Side
from adapterbench.commands.versions.timing import stopping_rule
from adapterbench.commands.versions.widening import can_widen, is_coarse, widened, without_equality
from adapterbench.engines.transformers.arms.trainee import (
    Trainee,
    owning_what_it_trains,
    trainable_copy,
)
from adapterbench.engines.transformers.passes.bench import Bench
from adapterbench.engines.transformers.passes.gaps import rounding_of
from adapterbench.engines.transformers.passes.training import Learner, time_steps
from adapterbench.engines.transformers.tasks.training_data import STEP
from adapterbench.files import MIB
from adapterbench.schema.events import Progress, Report
from adapterbench.schema.sections import OutputDifference
from adapterbench.stats.estimate import significant
from adapterbench.worker.timing.turns import StepCallbacks

# This is the distance that counts as rounding in float32, as a share of a tensor's norm. Sums in
# another order differ by far less.
_FLOAT32_ROUNDING = 1e-3
# A coarser dtype is allowed this many times its epsilon.
_EPSILONS = 8


@torch.enable_grad()
def compare_training(bench: Bench, sides: Sequence[Side], order: Order, report: Report) -> None:
    learners = []
    if order.outputs:
        report(OutputsCompared(_compare_first_step(bench, sides, report)))
    for side, arm in zip(sides, bench.arms, strict=True):
        report(Progress("memory"))
        with side.active():
            learner = Learner(arm, bench)
            learners.append(learner)
            peak = learner.weigh().peak_memory_mb or 0
            learner.require_training()
        if order.memory:
            report(SideWeighed(side=arm.name, peak_bytes=round(peak * MIB), counts={}))
    time_steps(bench, learners, stopping_rule(bench.experiment, order), report)


def _compare_first_step(
    bench: Bench, sides: Sequence[Side], report: Report
) -> dict[str, OutputDifference]:
    """Returns how the two sides' loss and gradients differ on the first batch.

    Half precision could hide a change, so the step is then taken in float32 too, where it can be.
    """
    workload = bench.workload
    settings = bench.experiment.settings

    def compared(rounding: float, in_float32: bool) -> dict[str, OutputDifference]:
        used = settings.model_copy(update={"autocast": None}) if in_float32 else settings
        losses = []
        gradients = []
        for side, arm in zip(sides, bench.arms, strict=True):
            report(Progress("quality"))
            with side.active():
                model = owning_what_it_trains(trainable_copy(arm, used))
                trainee = Trainee(widened(model) if in_float32 else model, used)
                # Both sides then drop out the same units.
                torch.manual_seed(settings.seed)
                loss = trainee.backward(bench.requests[STEP][0].payload, StepCallbacks())
            losses.append({"loss": loss})
            gradients.append(trainee.gradients())
        return {"loss": _apart(rounding, *losses), "gradients": _apart(rounding, *gradients)}

    autocast_epsilon = torch.finfo(getattr(torch, settings.autocast or "float32")).eps
    rounding = _EPSILONS * max(rounding_of(workload.model), autocast_epsilon)
    found = compared(max(rounding, _FLOAT32_ROUNDING), in_float32=False)
    if rounding <= _FLOAT32_ROUNDING:
        return found
    if is_coarse(workload) and not can_widen(workload):
        return without_equality(found, report)
    exact = compared(_FLOAT32_ROUNDING, in_float32=True)
    return {kind: exact[kind] if each.unchanged else each for kind, each in found.items()}


def _apart(
    rounding: float, old: Mapping[str, Tensor], new: Mapping[str, Tensor]
) -> OutputDifference:
    """Returns how far the new tensors lie from the old, and whether that is within `rounding`.

    They are matched by their order, since a version may rename them.
    """
    if [t.shape for t in old.values()] != [t.shape for t in new.values()]:
        return OutputDifference(unchanged=False)
    before = torch.cat([tensor.cpu().double().flatten() for tensor in old.values()])
    after = torch.cat([tensor.cpu().double().flatten() for tensor in new.values()])
    if not before.isfinite().all():
        return OutputDifference()
    if not after.isfinite().all():
        return OutputDifference(unchanged=False)
    distance = float((after - before).norm() / before.norm().clamp(1e-30))
    return OutputDifference(
        relative_difference=significant(distance), unchanged=distance <= rounding
    )
