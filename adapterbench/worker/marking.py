"""Whether a generated answer is right. It knows only text and token ids, so any engine can ask."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

from adapterbench.schema.generation import Matches, WrongAnswer
from adapterbench.storage.fingerprint import digest

WRONG_ANSWERS_KEPT = 5
# In tokens. Two right answers that are longer would differ in their wording.
_LONGEST_TEXT, _LONGEST_JSON = 48, 512
_KEPT_OF_A_TEXT = 400


@dataclass(frozen=True)
class Question:
    text: str
    asked: list[int]
    """The tokens of `text`, from which an answer is generated."""
    prompt: list[int]
    answer: list[int]
    """These two split the tokens of both together, one of which may span the join."""
    expected: str = ""
    lead: str = ""
    """What a chat template writes before every answer."""
    ends: tuple[str, ...] = ()
    ends_with_its_line: bool = False

    @property
    def is_json(self) -> bool:
        return _as_json(self.expected) is not None

    @property
    def new_tokens(self) -> int:
        """Enough for the right answer in other tokens, and for JSON in another layout."""
        return math.ceil((2 if self.is_json else 1.25) * len(self.answer)) + 3

    def read(self, output: str) -> tuple[str, bool]:
        """The answer in an output, and whether that has come to its end."""
        text = output.lstrip().removeprefix(self.lead).lstrip()
        cuts = [text.index(end) for end in self.ends if end in text]
        lines = self.expected.count("\n") + 1
        if self.ends_with_its_line and text.count("\n") >= lines:
            cuts.append(len(text) - len(text.split("\n", lines)[-1]))
        return text[: min(cuts, default=None)].strip(), bool(cuts)

    def is_right(self, output: str) -> bool:
        given = self.read(output)[0]
        return (
            _as_json(given) == _as_json(self.expected) if self.is_json else given == self.expected
        )

    def is_settled_by(self, start: str) -> bool:
        """Whether the rest of an output that starts so could change nothing."""
        given, has_ended = self.read(start)
        if has_ended or self.is_json:
            return has_ended
        # A token may end in the middle of a letter.
        given = given.rstrip("\ufffd")
        hopeful = (self.expected, self.lead)
        return not (given.startswith(self.expected) or any(t.startswith(given) for t in hopeful))


def why_no_exact_match(questions: Sequence[Question]) -> str | None:
    is_json = fmean(question.is_json for question in questions) > 0.5
    length = median(len(question.answer) for question in questions)
    if length <= (_LONGEST_JSON if is_json else _LONGEST_TEXT):
        return None
    return f"There is no exact match, which says nothing of answers of about {length:.0f} tokens."


def marked(questions: Sequence[Question], outputs: Mapping[str, Sequence[str]]) -> Matches:
    """`outputs` are by arm."""
    found = Matches(examples=digest([(q.text, q.expected) for q in questions]), correct={})
    for arm, texts in outputs.items():
        pairs = list(zip(questions, texts, strict=True))
        found.correct[arm] = [int(question.is_right(text)) for question, text in pairs]
        if valid := [_as_json(q.read(text)[0]) is not None for q, text in pairs if q.is_json]:
            found.valid_json[arm] = round(fmean(valid), 6)
        wrong = [(question, text) for question, text in pairs if not question.is_right(text)]
        found.wrong[arm] = [
            WrongAnswer(
                prompt=question.text[-_KEPT_OF_A_TEXT:],
                expected=question.expected[:_KEPT_OF_A_TEXT],
                given=question.read(text)[0][:_KEPT_OF_A_TEXT],
            )
            for question, text in wrong[:WRONG_ANSWERS_KEPT]
        ]
    return found


def _as_json(text: str) -> str | None:
    """One spelling for each object or list. Python's own equality would take true for 1."""
    try:
        value = json.loads(text, parse_float=_number)
    except (ValueError, RecursionError):
        return None
    return json.dumps(value, sort_keys=True) if isinstance(value, dict | list) else None


def _number(text: str) -> Any:
    return int(value) if (value := float(text)).is_integer() else value
