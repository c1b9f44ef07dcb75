"""Prints untrusted strings safely, and formats figures. None becomes `MISSING`."""

import re
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any

from rich.console import Console

from adapterbench.schema.sections import Gated, HasOverhead, Scores
from adapterbench.stats.change import Change, Interval

MISSING = "-"
WIDTH = 80
_MOST_NAMES = 3


def console(file: IO[str] | None = None, stderr: bool = False) -> Console:
    """Returns a console that prints strings as they are, since names and errors may hold markup."""
    plain: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False}
    # In a notebook, rich would draw into the cell whatever file it was given.
    screen = Console(file=file, stderr=stderr, force_jupyter=False, **plain)
    if not screen.is_terminal:
        screen.width = WIDTH
    return screen


def wrapped(text: str, width: int, hanging: str = "") -> str:
    """Wraps each line of the text, without splitting a word or a path.

    Continuation lines are indented like the line that they continue, and by `hanging` more.
    """
    return "\n".join(
        textwrap.fill(
            line,
            width,
            subsequent_indent=line[: len(line) - len(line.lstrip())] + hanging,
            break_long_words=False,
            break_on_hyphens=False,
        )
        for line in printable(text).split("\n")
    )


def say(line: str, style: str = "", stderr: bool = False) -> None:
    # A closed terminal or pipe is no reason to stop. Rich exits on a broken pipe.
    with suppress(OSError, SystemExit):
        console(stderr=stderr).print(printable(line), style=style, soft_wrap=True)


def printable(text: str) -> str:
    """Replaces control characters, with which untrusted text could drive the terminal, by "?".

    It also replaces the characters that XML forbids, since no chart could hold them.
    """
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", "?", text)


def percent(value: float | None) -> str:
    """Formats a change that is already in percent, with its sign: 2.5 becomes "+2.5%"."""
    return MISSING if value is None else f"{value:+z.1f}%"


def share(value: float | None) -> str:
    """Formats a fraction as a percentage: 0.25 becomes "25.0%"."""
    return MISSING if value is None else f"{value:.1%}"


def rough(value: float | None) -> str:
    """Formats a number to three significant digits, or as a whole number from 100 up."""
    if value is None:
        return MISSING
    return number(value) if abs(value) >= 100 else f"{value:.3g}"


def interval(bounds: Interval | None) -> str:
    return MISSING if bounds is None else f"{bounds[0]:+z.1f} to {bounds[1]:+z.1f}"


def change_text(change: Change | None) -> str:
    """Formats a change in percent with its interval, as in "+2.5% (+1.0 to +4.0)"."""
    if change is None:
        return MISSING
    bounds = f" ({interval(change.interval)})" if change.interval else ""
    return percent(change.value) + bounds


def overhead_text(figure: HasOverhead | None) -> str:
    return change_text(figure.overhead) if figure else MISSING


def loss_change_text(figures: Scores) -> str:
    if figures.loss_change is None:
        return MISSING
    bounds = figures.loss_change_ci
    range_ = f" ({bounds[0]:+z.3f} to {bounds[1]:+z.3f})" if bounds else ""
    return f"{figures.loss_change:+z.3f}{range_}"


def gate_verdict(found: Gated) -> str | None:
    """Returns what a table says of something that a gate did not pass, or None if it passed."""
    if found.regression:
        return "REGRESSION"
    return "could not tell" if found.could_not_tell else None


def some(names: Sequence[str]) -> str:
    """Lists the first few names, and says how many more there are."""
    listed = ", ".join(names[:_MOST_NAMES])
    if len(names) > _MOST_NAMES:
        return f"{listed} and {len(names) - _MOST_NAMES} more"
    return listed


def counted(count: int, noun: str) -> str:
    """Returns a count with its noun, such as "1 step" or "2 steps"."""
    return f"{count:,} {noun}{'s' if count != 1 else ''}"


def milliseconds(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    # A time has four digits, so that two times agree with the overhead printed beside them.
    if seconds >= 1:
        decimals = 0
    elif seconds >= 0.1:
        decimals = 1
    elif seconds >= 0.01:
        decimals = 2
    else:
        decimals = 3
    return f"{seconds * 1000:.{decimals}f}"


def number(value: float | None, decimals: int = 0) -> str:
    return MISSING if value is None else f"{value:,.{decimals}f}"


def metric(value: float | None) -> str:
    """Formats a number with a metric prefix, such as "1.5M"."""
    return _scaled(value, 1000, ["", "k", "M", "G", "T", "P"])


def binary(size: float | None) -> str:
    """Formats a size in bytes with a binary unit, such as "1.5 MiB"."""
    return _scaled(size, 1024, [" B", " KiB", " MiB", " GiB", " TiB"])


def _scaled(value: float | None, step: int, suffixes: list[str]) -> str:
    if value is None:
        return MISSING
    power = 0
    # From 999.5 up, three significant digits would round to 1e+03.
    while abs(value) >= 999.5 and power < len(suffixes) - 1:
        value = value / step
        power += 1
    return f"{value:z.3g}{suffixes[power]}"
