"""Builds one adapter under each copy of PEFT, with the same weights, and weighs it."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn

from adapterbench.experiment.arms import ArmSpec
from adapterbench.schema.messages import Report
from adapterbench.studies.versions.events import SideWeighed
from adapterbench.worker.arms import Arm
from adapterbench.worker.arms.adapter import attach_adapter
from adapterbench.worker.arms.peft_copies import PeftCopies
from adapterbench.worker.arms.refusals import why_not
from adapterbench.worker.arms.weights import load_weights
from adapterbench.worker.operators import LiveTensors, Operation, Watching
from adapterbench.worker.passes.counts import StepCounter
from adapterbench.worker.passes.smoke_runs import run_briefly
from adapterbench.worker.tensors import size_in_bytes, storage_of, tensors_of
from adapterbench.worker.timing.turns import Request, StepCallbacks
from adapterbench.worker.workloads.interface import Workload


class SideError(Exception):
    """One copy of PEFT failed. The cause is its error."""

    def __init__(self, side: str, error: Exception) -> None:
        super().__init__(why_not(error))
        self.side = side


@dataclass
class Side:
    """One of the two copies of PEFT, with the spec of the arm that it builds."""

    spec: ArmSpec
    copies: PeftCopies
    live: LiveTensors = field(default_factory=LiveTensors)
    """What this copy has allocated since its import, wherever it keeps that."""

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Turns any error within the block into a `SideError` that names this side."""
        try:
            yield
        except SideError:
            raise
        except Exception as error:
            raise SideError(self.spec.name, error) from error

    @contextmanager
    def active(self) -> Iterator[None]:
        """Makes this side's copy of PEFT the one in use, and blames it for any error."""
        with self.blamed(), self.copies.using(self.spec.peft):
            yield

    def build(self, workload: Workload, report: Report) -> Arm:
        def run(model: nn.Module, request: Request, callbacks: StepCallbacks) -> Any:
            with self.blamed():
                return workload.run(model, request, callbacks)

        with self.active(), Watching(self.live.note):
            adapted = attach_adapter(workload, self.spec, report)
        return Arm(
            spec=self.spec, model=adapted.model, run=run, adapted=replace(adapted, tensors=[])
        )

    def with_weights(self, arm: Arm, workload: Workload, weights: Path | None) -> Arm:
        """Returns the arm with these weights loaded, ready to be timed.

        With None, it keeps the weights that it was built with.
        """
        assert arm.adapted

        def load(model: nn.Module) -> nn.Module:
            if weights:
                load_saved(model, self.spec, weights)
            return model.eval().requires_grad_(False)

        with self.active(), Watching(self.live.note):
            model = workload.derive(arm.model, load)
        return replace(arm, model=model, adapted=replace(arm.adapted, model=model))

    def weigh(self, arm: Arm, request: Request) -> SideWeighed:
        """Measures the peak of tensor memory in the first steps, which is the same in every run."""
        counter = StepCounter()
        live = self.live

        def after_step(phase: str) -> None:
            counter.end_step(phase)
            # A patch may be in place only while the model runs, so this is the time to look.
            self.copies.find_patches()

        def note(operation: Operation) -> None:
            live.note(operation)
            counter.note(operation)

        with self.active():
            copy = arm.copy()
            gc.collect()
            inherited = (t for t in tensors_of(copy.model) if storage_of(t) not in live.storages)
            shared = size_in_bytes(inherited)
            live.peak = live.now
            with Watching(note):
                run_briefly(copy, request, after_step)
        return SideWeighed(self.spec.name, shared + live.peak, counter.by_phase)


def load_saved(model: nn.Module, spec: ArmSpec, weights: Path) -> None:
    assert spec.adapter
    load_weights(model, replace(spec.adapter, weights=weights), spec.autocast_adapter_dtype)
