"""The error for bad input, and the wording that its messages share."""

import difflib
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Something that the user can fix. The message names the file, the field and the way out."""


class NothingToCompare(InputError):
    """Every arm but the base was skipped. The runner adds their reasons to the message."""


class ServerError(Exception):
    """A server failed, or did other work than it was asked to. The message says what to do."""


class TooBusy(Exception):
    """Other work on the machine left too little of the timing undisturbed."""


class Busy(ServerError):
    """A server turned a request away, and may take it after `wait` seconds."""

    def __init__(self, message: str, wait: float) -> None:
        super().__init__(message)
        self.wait = wait


def raise_all(errors: Iterable[InputError]) -> None:
    """Raises them as one, a line each, so that one look finds every slip."""
    if messages := list(dict.fromkeys(map(str, errors))):
        raise InputError("\n".join(messages))


@contextmanager
def noting(problems: list[str]) -> Iterator[None]:
    """Adds an `InputError`'s lines to `problems`, and goes on."""
    try:
        yield
    except InputError as error:
        problems += [line for line in str(error).splitlines() if line not in problems]


def missing_extra(what: str, extra: str) -> str:
    return f"{what} needs the {extra} extra. In the checkout, run `pip install '.[{extra}]'`."


def show(value: object, limit: int = 80) -> str:
    """A value as it would stand in a JSON file, short enough for a message."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def suggest(word: str, known: Iterable[str], otherwise: str = "") -> str:
    """A sentence that offers the nearest known word, or `otherwise` when none is near."""
    by_lower = {name.lower(): name for name in sorted(known)}
    near = difflib.get_close_matches(word.lower()[:200], by_lower)
    # Swapped letters are the likeliest slip.
    near.sort(key=lambda name: sorted(name) != sorted(word.lower()))
    return f"Did you mean {show(by_lower[near[0]])}?" if near else otherwise


def is_out_of_memory(error: BaseException) -> bool:
    """Each device has its own exception for it, and libraries wrap that in theirs."""
    said = re.search(r"out of memory|can't allocate memory|_ALLOC_FAILED", str(error), re.I)
    own = bool(said) or "MemoryError" in type(error).__name__
    return own or (error.__cause__ is not None and is_out_of_memory(error.__cause__))


def first_line(error: BaseException) -> str:
    """The gist of a library's exception."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    # A first line that ends in a colon only announces the cause.
    gist = " ".join(lines[:2]) if lines and lines[0].endswith(":") else "".join(lines[:1])
    return gist[:500] or type(error).__name__
