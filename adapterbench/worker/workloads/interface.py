"""What the measuring passes need from a task."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from statistics import fmean
from typing import Any, ClassVar

from torch import Tensor, nn

from adapterbench.experiment import Experiment
from adapterbench.schema.messages import Load, Prompts, Report, Work
from adapterbench.schema.result import Output, Prompt
from adapterbench.worker.devices import Device


class StopRun(BaseException):
    """Raised from a mark to end a run early. No library takes it for an error of its own."""


class StepCallbacks:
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
    prompt: Prompt = field(default_factory=Prompt)
    load: Load = field(default_factory=lambda: Load(1, {}, {}))
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """Further ones for the model, in a task that has `by_sample`."""


Requests = dict[str, list[Request]]


class Workload(ABC):
    unit: ClassVar[str]
    """What it delivers: tokens, samples or images."""
    stages: ClassVar[dict[str, tuple[str, ...]]]
    """Each with the phases that `run` marks, in order."""
    own_settings: ClassVar[tuple[str, ...]]
    """Those that not every task has a use for."""
    peft_task_types: tuple[str | None, ...]
    """The first is for a config that names none."""
    output: Output
    model: nn.Module
    """What takes the adapter."""
    revision: str | None

    def __init__(self, experiment: Experiment, device: Device) -> None:
        self.experiment, self.device = experiment, device
        self.name = experiment.settings.model_id

    def settings_in_use(self) -> Sequence[str]:
        return self.own_settings

    def prepare(self, models: Sequence[nn.Module], report: Report) -> Requests:
        requests = self.requests(models, report)
        report(Prompts({name: [r.prompt for r in group] for name, group in requests.items()}))
        loads = {
            name: Load(
                group[0].load.delivers,
                {stage: fmean(r.load.volumes[stage] for r in group) for stage in self.stages},
                group[0].load.params,
            )
            for name, group in requests.items()
        }
        report(Work(self.unit, self.stages, loads))
        return requests

    @abstractmethod
    def load_model(self, quantized: bool) -> nn.Module:
        """Loads the base once more, with weights of its own."""

    def encode(self, text: str) -> list[int]:
        """Token ids, for a method that is built from text."""
        raise ValueError("this method is built from text, and this model takes none")

    @abstractmethod
    def requests(self, models: Sequence[nn.Module], report: Report) -> Requests:
        """The inputs by category, in a form that every one of `models` can take."""

    @abstractmethod
    def run(self, model: nn.Module, request: Request, callbacks: StepCallbacks) -> Any:
        """Does the work as a user's program would."""

    @abstractmethod
    def render(self, request: Request, output: Any) -> str:
        """What `run` returned, for people to read."""

    @abstractmethod
    def evaluation_inputs(self, requests: Requests) -> Sequence[Any]:
        """The inputs on which the arms' outputs are compared."""

    @abstractmethod
    def predict(self, model: nn.Module, example: Any) -> Tensor:
        """A row for each token or sample: its logits, embedding or latent."""

    def by_sample(self, model: nn.Module, request: Request) -> Sequence[Tensor]:
        """For each sample of a batch, rows like those of `predict`."""
        raise NotImplementedError("this task passes no arguments on to the model")

    def next_tokens(self, example: Any) -> Tensor | None:
        """What the rows but the last should predict, where that is known."""
        return None


def in_turns(requests: Requests) -> list[Request]:
    """One from each category, and round again."""
    return [request for turn in zip_longest(*requests.values()) for request in turn if request]
