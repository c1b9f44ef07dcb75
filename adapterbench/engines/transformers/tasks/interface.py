"""What the measuring passes need from a task."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

from torch import Tensor, nn

from adapterbench.answers.marking import Marking
from adapterbench.answers.questions import Output, Question, RowProgress
from adapterbench.data.prompts import Example
from adapterbench.engines.transformers.arms import Arm
from adapterbench.engines.transformers.arms.base import Base
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.events import Load, Prompts, Report, Work
from adapterbench.schema.generation import OutputKind
from adapterbench.worker.timing.turns import Request, Requests, StepCallbacks


class Workload(Base):
    """A task: it loads the base, prepares the inputs, and runs a model on them."""

    unit: ClassVar[str]
    """What the task delivers: tokens, samples or images."""
    stages: ClassVar[dict[str, tuple[str, ...]]]
    """The phases that `run` reports for each stage, in order."""
    task_settings: ClassVar[tuple[str, ...]]
    """The settings that this task uses, among those that not every task has a use for."""
    output: OutputKind
    """What the rows of `predict` stand for: tokens, labels, embeddings or latents."""
    revision: str | None
    prompter: Any = None
    """A `Prompter`, in a task that reads text."""
    why_not_as_trained: str | None = None
    """Why the files cannot give the model that was trained, if they cannot."""

    def settings_in_use(self) -> Sequence[str]:
        return self.task_settings

    def prepare(self, models: Sequence[nn.Module], report: Report) -> Requests:
        """Returns the inputs by category, and reports their prompts and their amount of work."""
        requests = self.requests(models, report)
        report(Prompts({name: [r.prompt for r in group] for name, group in requests.items()}))
        loads = {
            name: Load(
                delivers=group[0].load.delivers,
                volumes={
                    stage: fmean(r.load.volumes[stage] for r in group) for stage in self.stages
                },
                params=group[0].load.params,
            )
            for name, group in requests.items()
        }
        report(Work(self.unit, self.stages, loads))
        return requests

    @abstractmethod
    def requests(self, models: Sequence[nn.Module], report: Report) -> Requests:
        """Returns the inputs by category, such that every one of `models` can take them."""

    @abstractmethod
    def run(self, model: nn.Module, request: Request, callbacks: StepCallbacks) -> Any:
        """Does the work as a user's program would."""

    @abstractmethod
    def render(self, request: Request, output: Any) -> str:
        """Turns what `run` returned into text for people to read."""

    @abstractmethod
    def evaluation_inputs(self, requests: Requests) -> Sequence[Any]:
        """Returns the inputs on which the arms' outputs are compared."""

    @abstractmethod
    def predict(self, model: nn.Module, example: Any) -> Tensor:
        """Returns a row for each token or sample: its logits, embedding or latent."""

    def by_sample(self, model: nn.Module, request: Request) -> Sequence[Tensor]:
        """Returns rows like those of `predict` for each sample of a batch."""
        raise NotImplementedError("this task passes no arguments on to the model")

    def compiling_itself(self, request: Request) -> Request | None:
        """Returns the request as a user's program runs it, if the library then compiles unasked.

        Returns None if the library would not compile.
        """
        return None

    def shortened(self, request: Request) -> Request:
        """Returns the request cut to its first steps, if the task can end a run early."""
        return request

    def save_reader(self, folder: Path) -> None:
        """Saves the tokenizer with its chat template, or the processor."""
        self.prompter.tokenizer.save_pretrained(folder)

    def keep_only(self, model: nn.Module) -> None:
        """Lets go of the base, so that the weights which this model does not share are freed."""
        self.model = model

    def reads_alike(self, adapter: AdapterSpec) -> bool:
        """Says whether this adapter's tokenizer gives the inputs the tokens that they have here."""
        return True

    def next_tokens(self, example: Any) -> Tensor | None:
        """Returns the token that each row but the last should predict, or None if it is unknown."""
        return None


class Answering(ABC):
    """A task whose model can be scored on a given answer."""

    experiment: Experiment

    @abstractmethod
    def question(self, row: int, example: Example) -> Question:
        """Returns an example as a question, or raises `InputError` if it cannot be asked."""

    @abstractmethod
    def has_room(self, question: Question, virtual: int) -> bool:
        """Says whether the question fits the context beside `virtual` virtual tokens."""

    @abstractmethod
    def answer_logits(self, model: nn.Module, questions: Sequence[Question]) -> list[Tensor]:
        """Returns, for each question, a row of logits for each token of its answer.

        Each row is predicted from all that comes before its token. One more row may follow, which
        says what would come after the answer.
        """

    @abstractmethod
    def generate_answers(
        self,
        arm: Arm,
        questions: Sequence[Question],
        marking: Marking,
        starts: Mapping[int, Sequence[int]],
        progress: RowProgress,
    ) -> list[Output]:
        """Returns the arm's greedy answer to each question.

        `starts` has, for some rows, the tokens that the arm is known to find likeliest at first.
        """

    def general_questions(self, text: str) -> list[Question]:
        """Turns a text into questions to be scored on, or into none if the task cannot do that."""
        return []
