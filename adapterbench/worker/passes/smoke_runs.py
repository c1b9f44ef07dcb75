"""Short runs, and arms that join the bench only if they survive one."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from torch import nn

from adapterbench.errors import first_line, is_out_of_memory
from adapterbench.schema.messages import Report, SizeMeasured, Skipped
from adapterbench.worker.arms import Arm, Unavailable
from adapterbench.worker.arms.sharing import shared_copy
from adapterbench.worker.passes.bench import Bench
from adapterbench.worker.passes.sampling import SamplingPlan
from adapterbench.worker.tensors import size_in_bytes, tensors_of
from adapterbench.worker.workloads.interface import Request, Requests, StepCallbacks, StopRun

_STEPS = 2
_ARMS_OF_A_RUN = 3


class _FirstSteps(StepCallbacks):
    def __init__(self, after_step: Callable[[str], None]) -> None:
        self._after_step, self._steps = after_step, Counter[str]()

    def end_step(self, phase: str) -> None:
        self._after_step(phase)
        self._steps[phase] += 1
        if self._steps[phase] == _STEPS:
            raise StopRun


def run_briefly(
    arm: Arm, request: Request, after_step: Callable[[str], None] = lambda phase: None
) -> None:
    """Until a phase has repeated. That leaves the model in mid-call, so give it a copy."""
    with suppress(StopRun):
        arm.run(arm.model, request, _FirstSteps(after_step))


def smallest(requests: Requests) -> Request:
    return min((own for group in requests.values() for own in group), key=lambda own: own.size)


def why_not(error: Exception) -> str:
    """What PEFT or torch cannot do is skipped with this reason. A lack of memory is a failure."""
    if is_out_of_memory(error):
        raise error
    if isinstance(error, Unavailable | NotImplementedError):
        return first_line(error) if str(error) else "PEFT has not implemented it for this method"
    return f"it fails with {type(error).__name__}: {first_line(error).rstrip('.')}"


def try_arm(bench: Bench, name: str, build: Callable[[], nn.Module], report: Report) -> list[Arm]:
    """The arm, or nothing."""
    try:
        model = build().eval().requires_grad_(False)
        run_briefly(Arm(name, shared_copy(model), bench.workload.run), smallest(bench.requests))
    except Exception as error:
        report(Skipped(name, why_not(error)))
        return []
    report(SizeMeasured(name, size_in_bytes(tensors_of(model))))
    return [Arm(name, model, bench.workload.run)]


def plan_for(bench: Bench) -> SamplingPlan:
    """The budget grows with the arms, so that each gets as many generations as in a run."""
    settings, factor = bench.workload.experiment.settings, len(bench.arms) / _ARMS_OF_A_RUN
    return SamplingPlan(settings, bench.prompt_counts, budget_factor=max(factor, 1))


def adapter_arm(bench: Bench) -> Arm:
    return next(arm for arm in bench.arms if arm.name == "adapter")
