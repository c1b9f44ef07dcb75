"""Reads a prompts file: `{"category": ["prompt", ...], ...}`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from adapterbench.errors import InputError, show
from adapterbench.files import MIB, label
from adapterbench.jsonfile import read_object
from adapterbench.settings.values import MAX_PROMPTS

DEFAULT_PROMPTS = Path(__file__).with_name("default_prompts.json")
MAX_PROMPTS_BYTES = 32 * MIB
MAX_CATEGORIES = 100
LENGTH_CATEGORIES = ("short", "medium", "long")

Turn = dict[str, Any]
"""`role` and `content`, and whatever else a chat template may read, such as `tool_calls`."""
Conversation = list[Turn]
TOOLS = "tools"
"""The key under which a conversation's first turn holds the tools that the model is offered."""
PromptSet = Mapping[str, Sequence[str | Conversation]]
"""The prompts by category. A category is a named group of prompts, such as "short"."""


@dataclass(frozen=True)
class Example:
    """A prompt with its right answer, both as the data set has them."""

    prompt: str | Conversation
    answer: str | Turn
    """It is a whole turn where it holds more than text, and is empty if the row has none."""
    others: tuple[str, ...] = ()
    """Further answers that count as right."""
    row: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """The row as it is in the file, for the user's scorer."""
    place: str = field(default="", compare=False)
    """Where the row stands, such as "line 3"."""

    @property
    def content(self) -> list[object]:
        """What decides how the row is asked and marked, as data that can be hashed."""
        return [self.prompt, self.answer, *self.others]


class Inputs(NamedTuple):
    """The prompts to time and the examples to score, with any warnings from reading them."""

    prompts: PromptSet
    warnings: Sequence[str] = ()
    examples: Sequence[Example] = ()
    unanswered: Sequence[Example] = ()
    """A sample of the rows, if none has an answer. The user's scorer needs none."""
    answered_share: float | None = None
    """The share of the rows that have an answer, if the data has a column for one."""
    file: Path | None = None
    """The local file or folder that the prompts come from, unless they are the default ones."""


def length_category(tokens: int) -> str:
    """Returns the name of the one category that the setting `prompt_tokens` makes."""
    return f"{tokens} tokens"


def default_prompts(task: str) -> Path:
    file = DEFAULT_PROMPTS.with_name(f"default_prompts.{task}.json")
    return file if file.exists() else DEFAULT_PROMPTS


def read_prompts(path: Path) -> dict[str, list[str]]:
    return checked_prompts(read_object(path, MAX_PROMPTS_BYTES), label(path))


def checked_prompts(given: Mapping[str, Any], source: str) -> dict[str, list[str]]:
    """Checks the prompts, and returns them without the keys that are comments."""
    prompts = {name: texts for name, texts in given.items() if not name.startswith("_")}
    if not prompts:
        raise InputError(f'{source}: no prompts. Write them as {{"short": ["A prompt"]}}.')
    if len(prompts) > MAX_CATEGORIES:
        raise InputError(f"{source}: more categories than the limit of {MAX_CATEGORIES}.")
    if sum(len(texts) for texts in prompts.values() if isinstance(texts, list)) > MAX_PROMPTS:
        raise InputError(f"{source}: more prompts than the limit of {MAX_PROMPTS:,}.")
    for name, texts in prompts.items():
        check_text(name, f"{source}: a category's name")
        if not isinstance(texts, list) or not texts:
            raise InputError(
                f'{source}: {name}: {show(texts)} is not valid: list one or more prompts, ["..."].'
            )
        for number, text in enumerate(texts, 1):
            check_text(text, f"{source}: {name}: prompt {number}")
    return prompts


def check_text(text: object, place: str) -> None:
    if not isinstance(text, str):
        raise InputError(f"{place}: {show(text)} is not text. Put it in double quotes.")
    if not text.strip():
        raise InputError(f"{place} is empty. Write it or remove it.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{place} holds half of a \\u surrogate pair. Remove it.") from None
