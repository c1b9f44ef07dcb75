"""Turns a data set's rows into prompts, and samples them."""

import heapq
import itertools
import random
import re
from collections.abc import Iterator
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from adapterbench.errors import InputError, show, suggest
from adapterbench.experiment.jsonfile import label
from adapterbench.experiment.prompts import (
    MAX_CATEGORIES,
    Conversation,
    Example,
    Inputs,
    check_text,
)
from adapterbench.experiment.rows import (
    TEXT_FORMATS,
    Row,
    Rows,
    column_key,
    library_rows,
    text_rows,
)
from adapterbench.experiment.settings import BenchmarkConfig, DatasetSettings

HUB_ROWS = 100_000
UNSORTED = "all"
_USUAL_COLUMNS = ("prompt", "instruction", "messages", "conversations", "question", "text")
_USUAL_ANSWERS = ("completion", "output", "response", "answer")
_INSTRUCTION = "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n"
_INSTRUCTION_FOR_CHAT = "{instruction}\n\n{input}"
_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_ROLES = {"human": "user", "gpt": "assistant"}
_Item = TypeVar("_Item")


def sample_prompts(settings: BenchmarkConfig, source: str | Path, place: str) -> Inputs:
    """Without a category column, all prompts are in one category."""
    dataset = settings.dataset
    assert dataset
    reader = _Reader(dataset, settings.chat_template, source)
    if isinstance(source, Path) and source.suffix.lower() in TEXT_FORMATS:
        rows = text_rows(source, reader.wanted or _USUAL_COLUMNS)
    else:
        rows = library_rows(source, dataset, place)
    limit = dataset.max_rows or (None if isinstance(source, Path) else HUB_ROWS)
    rng = random.Random(settings.seed)
    answered = _Reservoir[Example](settings.answer_samples)
    timed = _Reservoir[tuple[str, str | Conversation]](dataset.num_samples)
    with closing(rows):
        for category, prompt, example in reader.prompts(rows, limit):
            # Only prompts draw a number, so blank rows do not change the sample.
            timed.offer(draw := rng.random(), (category, prompt))
            if example:
                answered.offer(draw, example)
        cut_short = next(rows, None) is not None
    chosen = timed.sample()
    reader.check_columns(found_any=bool(chosen))
    prompts: dict[str, list[str | Conversation]] = {}
    for category, prompt in chosen:
        prompts.setdefault(category, []).append(prompt)
    if len(prompts) > MAX_CATEGORIES:
        raise InputError(
            f"{place}: category_column gives {len(prompts)} categories, and the limit is "
            f"{MAX_CATEGORIES}. Choose another column."
        )
    notes = []
    if cut_short and not dataset.max_rows:
        notes.append(f"Only the first {limit:,} rows were read. Raise dataset.max_rows for more.")
    if len(chosen) < dataset.num_samples and "num_samples" in dataset.model_fields_set:
        notes.append(f"The data set has only {len(chosen)} of {dataset.num_samples} prompts.")
    if reader.has_answers and (lacking := timed.offered - answered.offered):
        notes.append(
            f"{lacking:,} of {timed.offered:,} rows have no answer as text, so the answer loss "
            "leaves them out."
        )
    return Inputs(prompts, notes, answered.sample())


class _Reservoir(Generic[_Item]):
    """Keeps the items that drew the smallest numbers."""

    def __init__(self, size: int) -> None:
        self._size, self.offered = size, 0
        self._heap: list[tuple[float, int, _Item]] = []

    def offer(self, draw: float, item: _Item) -> None:
        self.offered += 1
        add = heapq.heappush if len(self._heap) < self._size else heapq.heappushpop
        add(self._heap, (-draw, self.offered, item))

    def sample(self) -> list[_Item]:
        """In the order in which they came."""
        return [item for _, _, item in sorted(self._heap, key=lambda entry: entry[1])]


class _Reader:
    def __init__(self, dataset: DatasetSettings, chat: bool, source: str | Path) -> None:
        self._source = label(source) if isinstance(source, Path) else source
        self._chat, self._template = chat, dataset.template
        self._column = dataset.column and column_key(dataset.column)
        self._category = dataset.category_column and column_key(dataset.category_column)
        self._answer = dataset.answer_column and column_key(dataset.answer_column)
        self._seen: dict[str, None] = {}
        self.has_answers = False
        self.wanted = [self._column] if self._column else _fields(dataset.template or "")
        if dataset.template and not self.wanted:
            raise self._error("dataset.template names no column. Write one as {question}.")

    def prompts(
        self, rows: Rows, limit: int | None
    ) -> Iterator[tuple[str, str | Conversation, Example | None]]:
        for where, given in itertools.islice(rows, limit):
            row = {column_key(name): value for name, value in given.items()}
            if len(self._seen) < 100:
                self._seen |= dict.fromkeys(row)
            if not self.wanted and row:
                self._choose_column(row)
            if row and (prompt := self._prompt(row, where)):
                category = self._text(row, self._category, where) if self._category else UNSORTED
                yield category or "none", prompt, self._example(row, prompt, where)

    def check_columns(self, found_any: bool) -> None:
        named = {"template" if self._template else "column": self.wanted}
        named |= {"category_column": [self._category or ""], "answer_column": [self._answer or ""]}
        for key, columns in named.items():
            for column in columns:
                if column and self._seen and column not in self._seen:
                    hint = suggest(column, self._seen, f"It has {self._listing()}.")
                    raise self._error(f"dataset.{key}: there is no column {show(column)}. {hint}")
        if not found_any:
            raise self._error("no row holds a prompt. Add some, or check dataset.column.")

    def _choose_column(self, row: Row) -> None:
        self._column = next((name for name in _USUAL_COLUMNS if name in row), None)
        if self._column is None:
            raise self._error(f"set dataset.column to the prompt's one of {self._listing()}.")
        self.wanted = [self._column]
        if self._column == "instruction":
            self._template = _INSTRUCTION_FOR_CHAT if self._chat else _INSTRUCTION

    def _prompt(self, row: Row, where: str) -> str | Conversation:
        if self._column == "instruction" and not self._text(row, self._column, where):
            return ""
        if self._template:
            values = {name: self._text(row, name, where) for name in _fields(self._template)}
            return _fill(self._template, values)
        assert self._column
        if isinstance(turns := row.get(self._column), list):
            messages = self._conversation(turns, where)
            # The model is to give the last answer itself.
            while messages and messages[-1]["role"] == "assistant":
                messages.pop()
            return [message | {"content": message["content"].strip()} for message in messages]
        return self._text(row, self._column, where)

    def _example(self, row: Row, prompt: str | Conversation, where: str) -> Example | None:
        """Unlike a timed prompt, it keeps its spaces: they change the tokens, and so the loss."""
        if not self._template:
            given = row[self._column or ""]
            prompt = self._conversation(given, where) if isinstance(given, list) else str(given)
        taken = (*self.wanted, self._category)
        column = self._answer or next(
            (c for c in _USUAL_ANSWERS if c in row and c not in taken), None
        )
        if isinstance(prompt, list) and prompt[-1]["role"] == "assistant" and not self._answer:
            self.has_answers, answer, prompt = True, prompt[-1]["content"], prompt[:-1]
        elif column:
            self.has_answers, answer = True, self._answer_in(row, column, where)
        else:
            return None
        return Example(prompt, answer) if answer.strip() else None

    def _answer_in(self, row: Row, column: str, where: str) -> str:
        """A column that was only guessed may hold anything, and is then no reason to stop."""
        with nullcontext() if self._answer else suppress(InputError):
            if isinstance(turns := row.get(column), list) and len(turns) == 1:
                return self._conversation(turns, where)[0]["content"]
            return self._text(row, column, where) and str(row[column])
        return ""

    def _text(self, row: Row, column: str, where: str) -> str:
        value = row.get(column)
        if isinstance(value, list | dict | bytes):
            raise self._error(f"{where}: {column}: {show(value)} is not text. Use another column.")
        if text := "" if value is None or value != value else str(value).strip():
            check_text(text, f"{self._source}: {where}: {column}")
        return text

    def _conversation(self, turns: list[Any], where: str) -> Conversation:
        messages = []
        for turn in turns:
            row = turn if isinstance(turn, dict) else {}
            role_key, text_key = ("from", "value") if "from" in row else ("role", "content")
            if not (role := self._text(row, role_key, where)):
                raise self._error(
                    f'{where}: {show(turn)} is no message. Write {{"role": ..., "content": ...}}.'
                )
            text = self._text(row, text_key, where) and str(row[text_key])
            messages.append({"role": _ROLES.get(role, role), "content": text})
        return messages

    def _listing(self) -> str:
        return ", ".join(show(name, 30) for name in list(self._seen)[:20])

    def _error(self, problem: str) -> InputError:
        return InputError(f"{self._source}: {problem}")


def _fields(template: str) -> list[str]:
    return [column_key(match[1]) for match in _FIELD.finditer(template) if match[1]]


def _fill(template: str, values: dict[str, str]) -> str:
    """Leaves out a paragraph whose columns are all empty. `str.format` could reach attributes."""
    if not any(values.values()):
        return ""
    return "\n\n".join(
        _FIELD.sub(lambda match: values[column_key(match[1])] if match[1] else match[0][0], part)
        for part in template.split("\n\n")
        if not _fields(part) or any(values[name] for name in _fields(part))
    )
