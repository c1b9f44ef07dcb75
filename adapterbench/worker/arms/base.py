"""What building an arm needs to know of the loaded base. Each task's workload is one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from torch import nn

from adapterbench.experiment import Experiment
from adapterbench.worker.arms.sharing import Module, derive, shared_copy
from adapterbench.worker.arms.weights import SavedShapes
from adapterbench.worker.devices import Device
from adapterbench.worker.tensors import Address


class Base(ABC):
    peft_task_types: tuple[str | None, ...]
    """The first is for a config that names none."""
    model: nn.Module
    """What takes the adapter."""
    has_vocabulary = False
    is_shared = True
    """False in a process that has one arm, which may then write to the weights."""

    def __init__(self, experiment: Experiment, device: Device) -> None:
        self.experiment, self.device = experiment, device
        self.name = experiment.settings.model_id
        self.saved = SavedShapes()
        self.written: set[Address | None] = set()
        """The storages that building an arm has written to, and that were restored."""

    @abstractmethod
    def load_model(self, quantized: bool) -> nn.Module:
        """Loads the base once more, with weights of its own."""

    def derive(self, model: nn.Module, change: Callable[[Any], Module]) -> Module:
        return derive(model, change, self.written) if self.is_shared else change(shared_copy(model))

    def encode(self, text: str) -> list[int]:
        """Token ids, for a method that is built from text."""
        raise ValueError("this method is built from text, and this model takes none")
