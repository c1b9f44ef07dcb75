"""What building an arm needs to know of the loaded base. Each task's workload is one."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from torch import nn

from adapterbench.engines.transformers.arms.sharing import Module, derive, shared_copy
from adapterbench.engines.transformers.arms.weights import SavedShapes
from adapterbench.engines.transformers.tensors import Address
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.events import Report
from adapterbench.worker.devices import Device


class Base(ABC):
    """The loaded base model, with the experiment and the device that it was loaded for."""

    peft_task_types: tuple[str | None, ...]
    """PEFT's task types that fit this base. The first is used for a config that names none."""
    model: nn.Module
    """The model that the adapter is put on."""
    has_vocabulary = False
    is_shared = True
    """False in a process that has one arm, which may then write to the weights."""

    def __init__(self, experiment: Experiment, device: Device) -> None:
        self.experiment = experiment
        self.device = device
        self.name = experiment.settings.model_id
        self.saved = SavedShapes()
        self.written: set[Address | None] = set()
        """The storages that building an arm has needed a copy of."""

    @abstractmethod
    def load_model(self, quantized: bool) -> nn.Module:
        """Loads the base once more, with weights of its own."""

    def derive(self, model: nn.Module, change: Callable[[Any], Module]) -> Module:
        """Applies `change` to a copy of `model`. If arms share weights, those stay unchanged."""
        if self.is_shared:
            return derive(model, change, self.written)
        return change(shared_copy(model))

    def replaced_by(self, model: nn.Module, **settings: Any) -> Self:
        """Returns a copy of this base with `model` in the precision that `settings` describe."""
        other = copy.copy(self)
        other.model = model
        other.experiment = self.experiment.changed(**settings)
        return other

    def encode(self, text: str) -> list[int]:
        """Returns the token ids of `text`, for a method that is built from text."""
        raise self.experiment.error("task", "this method is built from text, and it takes none.")

    def peft_task_type(self, given: str | None) -> str | None:
        return given or self.peft_task_types[0]

    def in_pefts_format(self, spec: AdapterSpec, scratch: Path, report: Report) -> AdapterSpec:
        """Returns the adapter in a format that PEFT loads. Converted weights go to `scratch`."""
        if spec.single_file:
            raise self.experiment.error(
                "task", f'{spec.source} is a diffusion LoRA. Use "text-to-image".'
            )
        return spec
