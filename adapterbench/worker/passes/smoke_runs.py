"""Short runs, and arms that join the bench only if they survive one."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

from adapterbench.errors import first_line, is_out_of_memory
from adapterbench.experiment.arms import ArmSpec
from adapterbench.schema.messages import OutOfMemory, Report, SizeMeasured, Skipped
from adapterbench.worker.arms import Arm
from adapterbench.worker.arms.refusals import Unavailable, why_not
from adapterbench.worker.passes.untimed import untimed
from adapterbench.worker.tensors import size_in_bytes, tensors_of
from adapterbench.worker.timing.turns import AfterEachStep, Request, StopRun, smallest
from adapterbench.worker.workloads.interface import Workload

_STEPS_OF_ONE_PHASE = 2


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
            why = f"it does not fit in memory beside the other arms ({first_line(error)})"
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
