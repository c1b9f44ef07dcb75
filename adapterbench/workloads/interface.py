"""What the measuring passes need from a task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from adapterbench.devices import Device
from adapterbench.events import Report
from adapterbench.experiment import Experiment


class Marks:
    """A running model calls these, and may be paused inside them. These ones do nothing."""

    def end_step(self, phase: str) -> None:
        """One unit of output is done, such as a token."""

    def end_slice(self) -> None:
        """A part of a step is done. Every arm must cut a step into equally many."""

    def settle(self) -> None:
        """Waits for the device, so that what follows cannot hide behind queued work."""


@dataclass(frozen=True)
class Request:
    """One input, ready to run."""

    category: str
    index: int
    size: int
    payload: Any


Requests = dict[str, list[Request]]


class Workload(ABC):
    peft_task_type: ClassVar[str]
    model: nn.Module
    revision: str | None

    def __init__(self, experiment: Experiment, device: Device) -> None:
        self.experiment, self.device = experiment, device

    @abstractmethod
    def load_model(self, quantized: bool) -> nn.Module:
        """Loads the base once more, with weights of its own."""

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Token ids, for a method that is built from text."""

    @abstractmethod
    def prepare(self, models: Sequence[nn.Module], report: Report) -> Requests:
        """The inputs by category, in a form that every one of `models` can take."""

    @abstractmethod
    def run(self, model: nn.Module, request: Request, marks: Marks) -> Any:
        """Does the work as a user's program would."""

    @abstractmethod
    def render(self, request: Request, output: Any) -> str:
        """What `run` returned, for people to read."""

    @abstractmethod
    def passages(self, requests: Requests) -> list[Tensor]:
        """The token ids on which the arms' predictions are compared."""

    @abstractmethod
    def predict(self, model: nn.Module, passage: Tensor) -> Tensor:
        """The logits after each token of a passage."""
