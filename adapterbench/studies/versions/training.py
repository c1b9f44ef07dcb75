"""A training step under two copies of PEFT: its loss, gradients, memory and time."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from adapterbench.analysis.raw import significant
from adapterbench.files import MIB
from adapterbench.schema.messages import Progress, Report
from adapterbench.schema.sections import OutputDifference
from adapterbench.studies.versions.events import Order, OutputsCompared, SideWeighed
from adapterbench.studies.versions.sides import Side
from adapterbench.studies.versions.stopping import stopping_rule
from adapterbench.worker.passes.bench import Bench
from adapterbench.worker.passes.training import Learner, time_steps
from adapterbench.worker.timing.turns import StepCallbacks
from adapterbench.worker.workloads.training_data import STEP

# Of a tensor's length. Sums in another order differ by far less.
_FLOAT32_ROUNDING, _EPSILONS = 1e-3, 8


@torch.enable_grad()
def compare_training(bench: Bench, sides: Sequence[Side], order: Order, report: Report) -> None:
    settings, steps = bench.experiment.settings, bench.requests[STEP]
    learners, losses, gradients = [], [], []
    for side, arm in zip(sides, bench.arms, strict=True):
        report(Progress("memory"))
        with side.active():
            learners.append(learner := Learner(arm, bench))
            # Both sides then drop out the same units.
            torch.manual_seed(settings.seed)
            losses.append({"loss": learner.trainee.backward(steps[0].payload, StepCallbacks())})
            gradients.append(learner.trainee.gradients())
            learner.trainee.optimizer.zero_grad()
            peak = learner.weigh().peak_memory_mb or 0
            learner.require_training()
        if order.memory:
            report(SideWeighed(arm.name, round(peak * MIB), {}))
    if order.outputs:
        dtypes = [p.dtype for p in bench.workload.model.parameters() if p.is_floating_point()]
        dtypes += [getattr(torch, settings.autocast or "float32")]
        rounding = max(_FLOAT32_ROUNDING, *(_EPSILONS * torch.finfo(d).eps for d in set(dtypes)))
        forms = {"loss": losses, "gradients": gradients}
        report(OutputsCompared({form: _apart(rounding, *pair) for form, pair in forms.items()}))
    del gradients
    time_steps(bench, learners, stopping_rule(bench.experiment, order), report)


def _apart(
    rounding: float, old: Mapping[str, Tensor], new: Mapping[str, Tensor]
) -> OutputDifference:
    """Matched by their order, since a version may rename them."""
    if [t.shape for t in old.values()] != [t.shape for t in new.values()]:
        return OutputDifference(unchanged=False)
    before, after = (
        torch.cat([t.cpu().double().flatten() for t in s.values()]) for s in (old, new)
    )
    distance = float((after - before).norm() / before.norm().clamp(1e-30))
    return OutputDifference(
        relative_difference=significant(distance), unchanged=distance <= rounding
    )
