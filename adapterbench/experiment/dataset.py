"""Turns a data set's rows into prompts, and samples them."""

import heapq
import itertools
import random
import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from adapterbench.errors import InputError, show, suggest
from adapterbench.experiment.jsonfile import label
from adapterbench.experiment.prompts import MAX_CATEGORIES, Conversation, PromptSet, check_text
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
_INSTRUCTION = "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n"
_INSTRUCTION_FOR_CHAT = "{instruction}\n\n{input}"
_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_ROLES = {"human": "user", "gpt": "assistant"}


def sample_prompts(
    settings: BenchmarkConfig, source: str | Path, place: str
) -> tuple[PromptSet, list[str]]:
    """The prompts and any warnings. Without a category column, all are in one category."""
    dataset = settings.dataset
    assert dataset
    reader = _Reader(dataset, settings.chat_template, source)
    if isinstance(source, Path) and source.suffix.lower() in TEXT_FORMATS:
        rows = text_rows(source, reader.wanted or _USUAL_COLUMNS)
    else:
        rows = library_rows(source, dataset, place)
    limit = dataset.max_rows or (None if isinstance(source, Path) else HUB_ROWS)
    rng = random.Random(settings.seed)
    with closing(rows):
        # Only prompts draw a number, so blank rows do not change the sample.
        drawn = ((rng.random(), *item) for item in enumerate(reader.prompts(rows, limit)))
        chosen = heapq.nsmallest(dataset.num_samples, drawn)
        cut_short = next(rows, None) is not None
    reader.check_columns(found_any=bool(chosen))
    prompts: dict[str, list[str | Conversation]] = {}
    for _, _, (category, prompt) in sorted(chosen, key=lambda item: item[1]):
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
    return prompts, notes


class _Reader:
    def __init__(self, dataset: DatasetSettings, chat: bool, source: str | Path) -> None:
        self._source = label(source) if isinstance(source, Path) else source
        self._chat, self._template = chat, dataset.template
        self._column = dataset.column and column_key(dataset.column)
        self._category = dataset.category_column and column_key(dataset.category_column)
        self._seen: dict[str, None] = {}
        self.wanted = [self._column] if self._column else _fields(dataset.template or "")
        if dataset.template and not self.wanted:
            raise self._error("dataset.template names no column. Write one as {question}.")

    def prompts(self, rows: Rows, limit: int | None) -> Iterator[tuple[str, str | Conversation]]:
        for where, given in itertools.islice(rows, limit):
            row = {column_key(name): value for name, value in given.items()}
            if len(self._seen) < 100:
                self._seen |= dict.fromkeys(row)
            if not self.wanted and row:
                self._choose_column(row)
            if row and (prompt := self._prompt(row, where)):
                category = self._text(row, self._category, where) if self._category else UNSORTED
                yield category or "none", prompt

    def check_columns(self, found_any: bool) -> None:
        named = {"template" if self._template else "column": self.wanted}
        for key, columns in (named | {"category_column": [self._category or ""]}).items():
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
            return self._conversation(turns, where)
        return self._text(row, self._column, where)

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
            text = self._text(row, text_key, where)
            messages.append({"role": _ROLES.get(role, role), "content": text})
        # The model is to give the last answer itself.
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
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
