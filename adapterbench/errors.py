"""The program's own errors, and helpers that gather them, word them and read a library's."""

import difflib
import json
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_MAX_GIST_LENGTH = 500


QUOTING = " It reads: "
"""In a warning, what follows these words may be text of the user's data, which is kept private."""


class InputError(ValueError):
    """Something that the user can fix. The message names the file, the field and the way out."""


class NothingToCompare(InputError):
    """Every arm but the base was skipped. The runner adds their reasons to the message."""


class ServerError(Exception):
    """A server failed, or did other work than it was asked to. The message says what to do."""


class Refused(ServerError):
    """A server will not take one request, such as one that is too long. It may take others."""


class Busy(ServerError):
    """A server turned a request away, and may take it after `wait` seconds."""

    def __init__(self, message: str, wait: float) -> None:
        super().__init__(message)
        self.wait = wait


class TooBusy(Exception):
    """Other work on the machine left too little of the timing undisturbed."""


def raise_all(errors: Iterable[InputError]) -> None:
    """Raises any errors as one, with a line for each, so that the user sees them all at once."""
    if messages := list(dict.fromkeys(map(str, errors))):
        raise InputError("\n".join(messages))


@contextmanager
def noting(problems: list[str]) -> Iterator[None]:
    """Catches an `InputError` from the block, and adds its new lines to `problems`."""
    try:
        yield
    except InputError as error:
        problems += [line for line in str(error).splitlines() if line not in problems]


def missing_extra(what: str, extra: str) -> str:
    return f"{what} needs the {extra} extra. In the checkout, run `pip install '.[{extra}]'`."


def show(value: object, limit: int = 80) -> str:
    """Returns a value as it would stand in a JSON file, cut short enough for a message."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def suggest(word: str, known: Iterable[str], otherwise: str = "") -> str:
    """Returns a sentence that offers the nearest known word, or `otherwise` when none is near."""
    by_lower = {name.lower(): name for name in sorted(known)}
    near = difflib.get_close_matches(word.lower()[:200], by_lower)
    # Swapped letters are the likeliest slip, so a word with the same letters comes first.
    near.sort(key=lambda name: sorted(name) != sorted(word.lower()))
    return f"Did you mean {show(by_lower[near[0]])}?" if near else otherwise


def is_out_of_memory(error: BaseException) -> bool:
    """Checks whether an error, or one of its causes, says that memory ran out.

    Each device has its own exception for that, and libraries wrap it in theirs.
    """
    said = re.search(r"out of memory|can't allocate memory|_ALLOC_FAILED", str(error), re.I)
    if said or "MemoryError" in type(error).__name__:
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)


def first_line(error: BaseException) -> str:
    """Returns the gist of a library's exception, which is usually its first line."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if not lines:
        return type(error).__name__
    # A first line that ends in a colon only announces the cause.
    gist = " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]
    return gist[:_MAX_GIST_LENGTH]


def program() -> str:
    """Returns the command that started this program, for use in help and hints."""
    return "python run.py" if sys.argv[0].endswith("run.py") else "adapterbench"
