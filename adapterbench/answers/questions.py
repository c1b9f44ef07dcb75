"""What an engine is asked to answer, what it gives back, and how it shows its progress."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from adapterbench.data.prompts import Example
from adapterbench.errors import InputError
from adapterbench.files import digest
from adapterbench.schema.events import Message, Note, Progress, Report

_REPORT_EVERY_S = 0.5
# Rows end in batches, so a model's pace is known only after this many, or a quarter of all.
_ROWS_FOR_A_PACE = 50
LEAST_LIMIT = 256
_THOUGHT_TOKENS = 4096
"""The further tokens that an output gets by default if it holds a thought."""


@dataclass(frozen=True)
class Layout:
    """What a model writes around its answers, as its tokenizer and chat template show it."""

    ends: tuple[str, ...] = ()
    """The texts that end an answer, such as the end of a turn."""
    lead: str = ""
    """What the chat template writes before every answer."""
    thought: tuple[str, str] | None = None
    """The tags with which the template opens and closes a thought, if it writes thoughts."""
    starts_in_thought: bool = False
    """Whether the prompt ends by opening a thought."""
    is_plain_text: bool = False
    """Whether the model may simply write on after its answer, with nothing to end its turn."""


@dataclass(frozen=True)
class Question:
    row: int
    """Its place among the experiment's examples."""
    text: str
    asked: list[int]
    """The tokens of `text`, from which an answer is generated."""
    prompt: list[int]
    answer: list[int]
    """The text and its answer are tokenized together, and then split into `prompt` and `answer`.

    The loss is taken on these. One token may span the join, so `prompt` can differ from `asked`.
    """
    expected: str = ""
    others: tuple[str, ...] = ()
    """Further answers that count as right."""
    tools: tuple[str, ...] = ()
    """Where the answer is a call of tools, the names of those that it calls or is offered."""
    layout: Layout = Layout()

    def limit(self, chosen: int | None, is_thinking: bool = False) -> int:
        """Returns the most tokens of an output. `chosen` is the setting `answer_max_tokens`."""
        if chosen:
            return chosen
        # Twice the answer's tokens leave room for another wording, or for indented JSON.
        for_the_answer = max(LEAST_LIMIT, 2 * len(self.answer))
        return for_the_answer + _THOUGHT_TOKENS if is_thinking else for_the_answer


class Output(NamedTuple):
    """What a model generated for one question."""

    text: str
    """The text without the token at which generation stopped."""
    tokens: int | None
    """The number of tokens with that last one, or None if it is not known."""
    cut_off: bool = False
    """Whether it ran into the token limit, or into the end of the model's context."""


class Generated(Message):
    """One arm's output for each question. `grading.py` turns this event into marks."""

    arm: str
    questions: Sequence[Question]
    outputs: Sequence[Output]


def usable_questions(
    examples: Sequence[Example], ask: Callable[[int, Example], Question], report: Report
) -> list[Question]:
    """Returns a question for each example. One for which `ask` raises costs only itself."""
    questions = []
    refused: list[tuple[Example, InputError]] = []
    for row, example in enumerate(examples):
        try:
            questions.append(ask(row, example))
        except InputError as error:
            refused.append((example, error))
    if refused:
        example, reason = refused[0]
        report(left_out(len(refused), len(examples), example, str(reason)))
    return questions


def left_out(count: int, total: int, first: Example, reason: str) -> Note:
    """Returns the warning that some rows are not scored, with the reason for the first."""
    return Note(
        f"The scores leave out {count} of {total} rows. The first is {first.place}: {reason}"
    )


def row_ids(examples: Sequence[Example]) -> list[str]:
    """Returns a hash for each example, by which two results can be paired row by row."""
    seen = Counter[str]()
    ids = []
    for example in examples:
        content = digest(example.content)
        # Equal rows are told apart by their order.
        seen[content] += 1
        ids.append(digest([content, seen[content]])[:10])
    return ids


class RowProgress:
    """Reports how many of a stage's rows are done, and the time left at the pace so far.

    If several `models` each do the rows, each has a pace of its own, since an untrained base may
    write a hundred times as much as an adapter. The time left is unknown until all have a pace.
    """

    def __init__(
        self,
        stage: str,
        rows: int,
        report: Report,
        models: Collection[str] = ("",),
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._stage = stage
        self._rows = rows
        self._report = report
        self._models = list(models)
        self._clock = clock
        self._model = next(iter(models), "")
        self._done = Counter[str]()
        self._seconds = defaultdict[str, float](float)
        self._advanced_at = self._reported_at = clock()
        self._show()

    def turn_to(self, model: str) -> None:
        """Counts the rows and the seconds from here on as those of this model."""
        self._model = model

    def advance(self, rows: int = 1) -> None:
        """Counts rows as done. With 0, it only shows that the work goes on."""
        now = self._clock()
        self._done[self._model] += rows
        self._seconds[self._model] += now - self._advanced_at
        self._advanced_at = now
        if now - self._reported_at >= _REPORT_EVERY_S:
            self._reported_at = now
            self._show()

    def _show(self) -> None:
        detail = self._model
        if len(self._models) > 1:
            detail += f", model {self._models.index(self._model) + 1} of {len(self._models)}"
        done = (self._done[self._model], self._rows)
        self._report(Progress(self._stage, self._seconds_left(), done=done, detail=detail))

    def _seconds_left(self) -> float | None:
        left = 0.0
        for model in self._models:
            done = self._done[model]
            if not done or done < min(self._rows / 4, _ROWS_FOR_A_PACE):
                return None
            left += self._seconds[model] / done * (self._rows - done)
        return left
