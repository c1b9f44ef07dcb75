"""Builds one adapter under each copy of PEFT, with the same weights, and measures its memory."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from adapterbench.commands.versions.events import SideWeighed
from adapterbench.commands.versions.widening import can_widen, is_coarse, widened
from adapterbench.engines.transformers.arms import Arm
from adapterbench.engines.transformers.arms.adapter import attach_adapter
from adapterbench.engines.transformers.arms.peft_copies import PeftCopies
from adapterbench.engines.transformers.arms.refusals import why_not
from adapterbench.engines.transformers.arms.weights import load_weights
from adapterbench.engines.transformers.operators import LiveTensors, Operation, Watching
from adapterbench.engines.transformers.passes.counts import StepCounter
from adapterbench.engines.transformers.passes.gaps import Gap
from adapterbench.engines.transformers.passes.untimed import run_briefly
from adapterbench.engines.transformers.tasks.interface import Workload
from adapterbench.engines.transformers.tensors import size_in_bytes, storage_of, tensors_of
from adapterbench.experiment.arms import ArmSpec
from adapterbench.experiment.weight_files import WEIGHT_FILES
from adapterbench.schema.events import Report
from adapterbench.worker.timing.turns import Request, StepCallbacks

# Methods differ a thousandfold in how far noise moves their output. Too little would hide a change
# in the rounding, and too much would blow the rounding up into a change.
_NOISES = (0.002, 0.01, 0.05, 0.25, 1.0)
# The noise is enough once it moves the output this far, as `Gap.furthest` measures it.
_CLEAR_EFFECT = 0.02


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


def save_made_up_weights(arm: Arm, workload: Workload, example: Any, folder: Path) -> Path:
    """Saves the adapter's own weights plus noise, and returns the file.

    Most untrained adapters are the identity, where any code would give the same output. This takes
    the least noise that clearly moves the adapter's output.
    """
    widens = is_coarse(workload) and can_widen(workload)

    def predict(model: Any) -> Tensor:
        torch.manual_seed(workload.experiment.settings.seed)
        return workload.predict((widened(model) if widens else model).eval(), example)

    fresh = predict(arm.copy().model)
    chosen = None
    for noise in _NOISES:
        model = workload.derive(arm.model, partial(_add_noise, workload, noise))
        gap = Gap(workload)
        gap.add(predict(model), fresh)
        finite = gap.difference().unchanged is not None
        if finite or chosen is None:
            chosen = model
        if not finite or gap.furthest >= _CLEAR_EFFECT:
            break
    assert chosen
    chosen.save_pretrained(str(folder), save_embedding_layers=False)
    return folder / WEIGHT_FILES[0]


def _add_noise(workload: Workload, size: float, model: Any) -> Any:
    """Adds seeded noise to the trainable weights or, with none, to those that the base lacks."""
    generator = torch.Generator().manual_seed(workload.experiment.settings.seed)
    shared = set(map(storage_of, workload.model.parameters()))
    parameters = [p for p in model.parameters() if p.is_floating_point()]
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    targets = trainable or [p for p in parameters if storage_of(p) not in shared]
    for parameter in targets:
        parameter.data += size * torch.randn(parameter.shape, generator=generator).to(parameter)
    return model
