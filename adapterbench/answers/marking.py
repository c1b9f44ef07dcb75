"""Decides whether an answer is right. It needs only text and token ids, so it fits any engine."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

from adapterbench.files import digest
from adapterbench.schema.generation import Matches, WrongAnswer

WRONG_ANSWERS_KEPT = 5
# Two right answers that are longer than this would differ in their wording.
_LONGEST_TEXT_TOKENS = 48
_LONGEST_JSON_TOKENS = 512
_CHARACTERS_KEPT = 400


@dataclass(frozen=True)
class Question:
    """One example: what an arm is asked, the right answer, and how to find it in an output."""

    text: str
    asked: list[int]
    """The tokens of `text`, from which an answer is generated."""
    prompt: list[int]
    answer: list[int]
    """The text and its answer are tokenized together, and then split into `prompt` and `answer`.
    One token may span the join, so `prompt` can differ from `asked`."""
    expected: str = ""
    lead: str = ""
    """What a chat template writes before every answer."""
    ends: tuple[str, ...] = ()
    """The texts at which an answer ends."""
    ends_with_its_line: bool = False
    """Whether an answer also ends once it has as many lines as `expected`."""

    @property
    def is_json(self) -> bool:
        return _as_json(self.expected) is not None

    @property
    def new_tokens(self) -> int:
        """Enough tokens for the right answer tokenized otherwise, or for JSON in another layout."""
        headroom = 2 if self.is_json else 1.25
        return math.ceil(headroom * len(self.answer)) + 3

    def read(self, output: str) -> tuple[str, bool]:
        """Returns the answer in an output, and whether that answer has come to its end."""
        text = output.lstrip().removeprefix(self.lead).lstrip()
        cuts = [text.index(end) for end in self.ends if end in text]
        lines = self.expected.count("\n") + 1
        if self.ends_with_its_line and text.count("\n") >= lines:
            rest = text.split("\n", lines)[-1]
            cuts.append(len(text) - len(rest))
        if not cuts:
            return text.strip(), False
        return text[: min(cuts)].strip(), True

    def is_right(self, output: str) -> bool:
        given, _ = self.read(output)
        if self.is_json:
            return _as_json(given) == _as_json(self.expected)
        return given == self.expected

    def is_settled_by(self, start: str) -> bool:
        """Returns whether an output that begins with `start` can be marked without its rest."""
        given, has_ended = self.read(start)
        if has_ended or self.is_json:
            return has_ended
        # A token may end in the middle of a letter.
        given = given.rstrip("\ufffd")
        may_become_right = (
            given.startswith(self.expected)
            or self.expected.startswith(given)
            or self.lead.startswith(given)
        )
        return not may_become_right


def why_no_exact_match(questions: Sequence[Question]) -> str | None:
    """Returns the reason if the answers are too long to score by exact match, or else None."""
    is_json = fmean(question.is_json for question in questions) > 0.5
    length = median(len(question.answer) for question in questions)
    if length <= (_LONGEST_JSON_TOKENS if is_json else _LONGEST_TEXT_TOKENS):
        return None
    return f"There is no exact match, which says nothing of answers of about {length:.0f} tokens."


def marked(questions: Sequence[Question], outputs: Mapping[str, Sequence[str]]) -> Matches:
    """Marks each arm's answers. `outputs` holds the generated texts by arm."""
    found = Matches(examples=digest([(q.text, q.expected) for q in questions]), correct={})
    for arm, texts in outputs.items():
        pairs = list(zip(questions, texts, strict=True))
        found.correct[arm] = [int(question.is_right(text)) for question, text in pairs]
        json_answers = [question.read(text)[0] for question, text in pairs if question.is_json]
        if json_answers:
            valid = [_as_json(answer) is not None for answer in json_answers]
            found.valid_json[arm] = round(fmean(valid), 6)
        wrong = [(question, text) for question, text in pairs if not question.is_right(text)]
        found.wrong[arm] = [
            WrongAnswer(
                prompt=question.text[-_CHARACTERS_KEPT:],
                expected=question.expected[:_CHARACTERS_KEPT],
                given=question.read(text)[0][:_CHARACTERS_KEPT],
            )
            for question, text in wrong[:WRONG_ANSWERS_KEPT]
        ]
    return found


def _as_json(text: str) -> str | None:
    """Returns one spelling for each JSON object or list, and None for any other text.

    Answers are compared as text, since Python's own equality would take true for 1.
    """
    try:
        value = json.loads(text, parse_float=_parse_number)
    except (ValueError, RecursionError):
        return None
    return json.dumps(value, sort_keys=True) if isinstance(value, dict | list) else None


def _parse_number(text: str) -> Any:
    """Parses a whole float as an int, so that 1.0 and 1 have the same spelling."""
    value = float(text)
    return int(value) if value.is_integer() else value
