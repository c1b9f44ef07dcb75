"""Finds the prompt, the answer and the category in the columns of a row."""

import itertools
import json
import re
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from adapterbench.data.conversations import (
    CONTEXT_COLUMNS,
    as_plain_text,
    continued_by,
    earlier_turns,
    in_context,
    is_turns,
    turns_of,
)
from adapterbench.data.prompts import TOOLS, Conversation, Example, check_text
from adapterbench.data.rows import Row, Rows, column_key
from adapterbench.errors import InputError, show, suggest
from adapterbench.files import label
from adapterbench.jsonfile import object_or_list_in
from adapterbench.settings.config import BenchmarkConfig

USUAL_COLUMNS = ("prompt", "instruction", "messages", "conversations", "question", "text", "chosen")
_USUAL_ANSWERS = ("completion", "output", "response", "answer", "answers", "chosen")
_USUAL_LABELS = ("label", "labels")
# A list in one of these columns is what the model is to write. In any other, each item is right.
_WRITTEN_BY_THE_MODEL = ("completion", "output", "response", "chosen")
_SQUAD_KEYS = {"text", "answer_start"}
_INSTRUCTION = "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n"
_INSTRUCTION_FOR_CHAT = "{instruction}\n\n{input}"
_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
UNSORTED = "all"
"""The category of every prompt, where no column gives one."""
# A file whose first rows have no known column will have none later.
_ROWS_TO_FIND_A_COLUMN = 100
_MAX_COLUMNS_REMEMBERED = 100
_MAX_COLUMNS_SHOWN = 20


class ColumnReader:
    """Reads prompts from rows, and remembers which columns it saw and used, for its messages.

    `wanted` lists the columns that make a prompt. If the settings name none, it is empty until a
    row has one of `USUAL_COLUMNS`.
    """

    def __init__(self, settings: BenchmarkConfig, source: str | Path) -> None:
        dataset = settings.dataset
        assert dataset
        classifies = settings.task == "forward"
        self._match = settings.match
        self._usual_answers = (*_USUAL_LABELS, *_USUAL_ANSWERS) if classifies else _USUAL_ANSWERS
        self._source = label(source) if isinstance(source, Path) else source
        self._chat = settings.chat_template
        self._template = dataset.template
        self._own_template = bool(dataset.template)
        self._column = dataset.column and column_key(dataset.column)
        self._category = dataset.category_column and column_key(dataset.category_column)
        self._answer = dataset.answer_column and column_key(dataset.answer_column)
        self._seen: dict[str, None] = {}
        self._used: set[str] = set()
        self._lacking = 0
        self._first_lacking = ""
        self.has_answers = False
        self.wanted = [self._column] if self._column else _fields(dataset.template or "")
        if dataset.template and not self.wanted:
            raise self._error("dataset.template names no column. Write one as {question}.")

    def prompts(
        self, rows: Rows, limit: int | None
    ) -> Iterator[tuple[str, str | Conversation, Example]]:
        """Yields the category, the prompt and the example of each row that holds a prompt."""
        for where, given in itertools.islice(rows, limit):
            row = {column_key(name): value for name, value in given.items()}
            if not row:
                continue
            if len(self._seen) < _MAX_COLUMNS_REMEMBERED:
                self._seen |= dict.fromkeys(row)
            if not self.wanted:
                self._choose_column(row)
            if row.keys().isdisjoint(self.wanted):
                if not self._first_lacking:
                    self._first_lacking = where
                self._lacking += 1
                if not self.wanted and self._lacking >= _ROWS_TO_FIND_A_COLUMN:
                    return
                continue
            try:
                prompt, example = self._read(row)
                category = self._text(row, self._category) if self._category else UNSORTED
            except InputError as error:
                raise self._error(f"{where}: {error}") from None
            if prompt:
                example = replace(example or Example(prompt, answer=""), row=given, place=where)
                yield category or "none", prompt, example

    def notes(self) -> Iterator[str]:
        """Yields warnings about the rows that were left out and the columns that were not used."""
        if self._lacking:
            yield (
                f"{self._source}: {self._lacking:,} of its rows lack {show(self.wanted[0])} and "
                f"are left out. The first is {self._first_lacking}."
            )
        used = {*self._used, *self.wanted, *_fields(self._template or ""), self._category, ""}
        if unused := [show(name, 30) for name in self._seen if name not in used]:
            listing = ", ".join(unused[:_MAX_COLUMNS_SHOWN])
            yield f"{self._source}: these columns are not used: {listing}."

    def check_columns(self, found_any: bool) -> None:
        """Checks, once the rows are read, that the named columns exist and a prompt was found."""
        if self._seen and not self.wanted:
            raise self._error(f"set dataset.column to the prompt's one of {self._listing()}.")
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
        self._column = next((name for name in USUAL_COLUMNS if name in row), None)
        self.wanted = [self._column] if self._column else []
        if self._column == "instruction":
            self._template = _INSTRUCTION_FOR_CHAT if self._chat else _INSTRUCTION

    def _read(self, row: Row) -> tuple[str | Conversation, Example | None]:
        """Returns the prompt that is timed, and the example that is scored.

        The example keeps its outer spaces, since they change the loss.
        """
        prompt = self._prompt(row)
        if not prompt:
            return "", None
        answer, others = self._answer_in(row)
        if isinstance(prompt, str) and isinstance(answer, str):
            has_context = any(row.get(column) for column in CONTEXT_COLUMNS)
            if not (self._chat and has_context):
                if has_context:
                    prompt = self._after_earlier_turns(prompt, row)
                timed = prompt if self._template else prompt.strip()
                example = Example(prompt, answer, others) if answer.strip() else None
                return timed, example
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if isinstance(answer, str):
            answer = [{"role": "assistant", "content": answer}] if answer.strip() else []
        if turns[-1]["role"] == "assistant" and answer:
            # There are two answers. The column's wins only if the user named that column.
            if self._answer:
                turns = turns[:-1]
            else:
                answer = []
                others = ()
        self._used.update(CONTEXT_COLUMNS)
        timed_turns, example = self._split(in_context(continued_by(turns, answer), row))
        return timed_turns, replace(example, others=others) if example else None

    def _split(self, turns: Conversation) -> tuple[Conversation, Example | None]:
        """Splits off the last answer, which the model is to give itself.

        Returns the turns that are timed, and the example that is scored.
        """
        example = None
        last = turns[-1]
        if last["role"] == "assistant":
            self.has_answers = True
            if as_plain_text(last):
                # Every turn has a role and a content. A further key may hold tool calls.
                holds_more_than_text = len(last) > 2
                example = Example(turns[:-1], last if holds_more_than_text else last["content"])
        while turns and turns[-1]["role"] == "assistant":
            turns = turns[:-1]
        return turns, example

    def _prompt(self, row: Row) -> str | Conversation:
        if self._column == "instruction" and not self._text(row, self._column):
            return ""
        if self._template:
            values = {name: self._text(row, name) for name in _fields(self._template)}
            return _fill(self._template, values)
        assert self._column
        cell = row.get(self._column)
        if isinstance(cell, list):
            return turns_of(cell)
        return self._unstripped_text(row, self._column)

    def _after_earlier_turns(self, prompt: str, row: Row) -> str:
        """Puts the system prompt and the history before the prompt, as paragraphs.

        This is for when no chat template is used.
        """
        if self._own_template:
            return prompt
        self._used.update(set(CONTEXT_COLUMNS) - {TOOLS})
        return "\n\n".join([*(turn["content"] for turn in earlier_turns(row)), prompt])

    def _answer_in(self, row: Row) -> tuple[str | Conversation, tuple[str, ...]]:
        """Returns the row's answer, or "" if it has none, and any others that count as right.

        A column that was only guessed may hold anything, so a bad value in it is no error.
        """
        taken = (*self.wanted, self._category)
        guesses = (name for name in self._usual_answers if name in row and name not in taken)
        column = self._answer or next(guesses, None)
        if not column:
            return "", ()
        self.has_answers = True
        self._used.add(column)
        cell = row.get(column)
        with nullcontext() if self._answer else suppress(InputError):
            if is_turns(cell):
                return turns_of(cell), ()
            if isinstance(cell, list | dict):
                text = json.dumps(cell, ensure_ascii=False, default=str)
                check_text(text, column)
            else:
                text = self._unstripped_text(row, column)
            if accepted := self._accepted_answers(text, column):
                # A model that writes the whole list is right too.
                return accepted[0], (*accepted[1:], text)
            return text, ()
        return "", ()

    def _accepted_answers(self, text: str, column: str) -> list[str]:
        """Returns the answers that a cell lists, or none if the cell is itself the one answer."""
        value = object_or_list_in(text)
        if self._match == "json":
            return []
        if isinstance(value, dict) and value.keys() == _SQUAD_KEYS:
            value = value["text"]
        elif self._match == "auto" and column in _WRITTEN_BY_THE_MODEL:
            return []
        if not isinstance(value, list) or any(isinstance(item, list | dict) for item in value):
            return []
        return [str(item) for item in value if item is not None and str(item).strip()]

    def _unstripped_text(self, row: Row, column: str) -> str:
        """Returns a cell's text with its outer spaces, or "" if the cell is blank."""
        return str(row[column]) if self._text(row, column) else ""

    def _text(self, row: Row, column: str) -> str:
        value = row.get(column)
        if isinstance(value, list | dict | bytes):
            raise InputError(f"{column}: {show(value)} is not text. Use another column.")
        # Only NaN differs from itself. It is how pandas writes an empty cell.
        if value is None or value != value:
            return ""
        text = str(value).strip()
        if text:
            check_text(text, column)
        return text

    def _listing(self) -> str:
        return ", ".join(show(name, 30) for name in list(self._seen)[:_MAX_COLUMNS_SHOWN])

    def _error(self, problem: str) -> InputError:
        return InputError(f"{self._source}: {problem}")


def _fields(template: str) -> list[str]:
    """Returns the columns that a template names."""
    return [column_key(match[1]) for match in _FIELD.finditer(template) if match[1]]


def _fill(template: str, values: dict[str, str]) -> str:
    """Fills in a template, and leaves out each paragraph whose columns are all empty.

    It does not use `str.format`, with which a template could reach attributes.
    """
    if not any(values.values()):
        return ""

    def replacement(match: re.Match[str]) -> str:
        if match[1]:
            return values[column_key(match[1])]
        # A doubled brace stands for a single one.
        return match[0][0]

    return "\n\n".join(
        _FIELD.sub(replacement, part)
        for part in template.split("\n\n")
        if not _fields(part) or any(values[name] for name in _fields(part))
    )
