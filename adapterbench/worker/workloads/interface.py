"""What the measuring passes need from a task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

from torch import Tensor, nn

from adapterbench.experiment import Experiment
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.prompts import Example
from adapterbench.schema.generation import Output
from adapterbench.schema.messages import Load, Prompts, Report, Work
from adapterbench.worker.arms.base import Base
from adapterbench.worker.marking import Question
from adapterbench.worker.timing.turns import Request, Requests, StepCallbacks


class Workload(Base):
    unit: ClassVar[str]
    """What it delivers: tokens, samples or images."""
    stages: ClassVar[dict[str, tuple[str, ...]]]
    """Each with the phases that `run` reports, in order."""
    task_settings: ClassVar[tuple[str, ...]]
    """Those that not every task has a use for."""
    output: Output
    revision: str | None
    prompter: Any = None
    """A `Prompter`, in a task that reads text."""

    def settings_in_use(self) -> Sequence[str]:
        return self.task_settings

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

    def compiling_itself(self, request: Request) -> Request | None:
        """The request as a user's program runs it, where the library would then compile unasked."""
        return None

    def shortened(self, request: Request) -> Request:
        """With only its first steps, where the task can end a run early."""
        return request

    def save_reader(self, folder: Path) -> None:
        """Saves the tokenizer with its chat template, or the processor."""
        self.prompter.tokenizer.save_pretrained(folder)

    def keep_only(self, model: nn.Module) -> None:
        """Lets go of the base, so that the weights which this model does not share are freed."""
        self.model = model

    def reads_alike(self, adapter: AdapterSpec) -> bool:
        """Whether this adapter's tokenizer gives the inputs the tokens that they have here."""
        return True

    def next_tokens(self, example: Any) -> Tensor | None:
        """What the rows but the last should predict, where that is known."""
        return None


class Answering(ABC):
    """A task whose model can be scored on a given answer."""

    experiment: Experiment

    @abstractmethod
    def question(self, example: Example) -> Question: ...

    @abstractmethod
    def has_room(self, question: Question, virtual: int) -> bool: ...

    @abstractmethod
    def answer_logits(self, model: nn.Module, questions: Sequence[Question]) -> list[Tensor]:
        """For each, a row for each token of its answer, predicted from all that comes before it.

        One more row may follow, which says what would come after the answer.
        """

    @abstractmethod
    def spoken(self, tokens: Sequence[int]) -> str: ...

    @abstractmethod
    def generate_answers(self, model: nn.Module, questions: Sequence[Question]) -> list[str]:
        """Greedily."""

    def general_questions(self, text: str) -> list[Question]:
        """Text as the task can be scored on it, if it can."""
        return []
