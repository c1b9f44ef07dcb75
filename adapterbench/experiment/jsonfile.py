"""Reads JSON as people save it, within stated limits."""

import json
import math
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from adapterbench.errors import InputError, show
from adapterbench.files import MIB

MAX_CONFIG_BYTES = MAX_LINE = 4 * MIB
MAX_DEPTH = 32

_UNDECODED = re.compile("[\udc80-\udcff\x00]")
_STRING = r'"(?:[^"\\\n]++|\\.)*+"?'
_BRACKETS = re.compile(_STRING + r"|[\[\]{}]")
# Strings are matched first, so that nothing inside one is taken for a slip.
_COMMENTS = re.compile(_STRING + r"|//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_SLIPS = re.compile(_STRING + r"|\b(?:True|False|None)\b|,(?=\s*+[\]}])")
_REPAIRS = {"True": "true", "False": "false", "None": "null", ",": " "}
_HINTS = {
    "'": "JSON strings take double quotes.",
    **dict.fromkeys("\u201c\u201d\u2018\u2019", 'Replace curly quotes with straight ones (").'),
    "\u00a0": "Replace the no-break space with a plain one.",
    "#": 'For a comment, use // or a key that starts with "_".',
}


def label(path: Path) -> str:
    """A path as the user would type it."""
    try:
        return str(path.absolute().relative_to(Path.cwd()))
    except (ValueError, OSError):
        return str(path)


def whole(value: Any) -> Any:
    """Some tools write 8 as 8.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def read_json(
    path: Path, max_bytes: int = MAX_CONFIG_BYTES, parse: Callable[[str, str], Any] | None = None
) -> Any:
    if not path.is_file():
        problem = "not a regular file" if path.exists() else "no such file"
        raise InputError(f"{label(path)}: {problem}. Check the path.")
    if path.stat().st_size > max_bytes:
        raise InputError(f"{label(path)}: larger than the limit of {max_bytes // MIB} MiB.")
    return (parse or parse_json)("".join(read_lines(path, max_bytes)), label(path))


def read_object(path: Path, max_bytes: int = MAX_CONFIG_BYTES) -> dict[str, Any]:
    value = read_json(path, max_bytes)
    if not isinstance(value, dict):
        raise InputError(f'{label(path)}: expected an object, {{"key": ...}}, not {show(value)}.')
    return value


def parse_json(text: str, source: str) -> Any:
    """Parses JSON, and also takes comments, trailing commas and Python's constants."""
    # Repairs keep every character's position, so an error still points at the right place.
    text = _COMMENTS.sub(lambda m: m[0] if m[0][0] == '"' else re.sub(r"[^\n]", " ", m[0]), text)
    text = _SLIPS.sub(lambda m: _REPAIRS.get(m[0], m[0]), text)
    _check_depth(text, source)
    if not text.strip():
        raise InputError(f"{source}: the file is empty. It needs a JSON object, such as {{}}.")
    try:
        return json.loads(
            text, object_pairs_hook=_unique_keys, parse_constant=_finite, parse_float=_finite
        )
    except json.JSONDecodeError as error:
        hint = _HINTS.get(text[error.pos : error.pos + 1], "Fix the JSON there.")
        place = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"{source}: {place}: {error.msg.removesuffix(' at')}. {hint}") from None
    except _BadToken as error:
        lines = [
            text.count("\n", 0, m.start()) + 1 for m in islice(re.finditer(error.pattern, text), 5)
        ]
        place = f"line {' and '.join(map(str, dict.fromkeys(lines)))}: " if lines else ""
        raise InputError(f"{source}: {place}{error}") from None
    except ValueError:
        raise InputError(f"{source}: a number has too many digits. Shorten it.") from None


def read_lines(path: Path, longest: int = MAX_LINE) -> Iterator[str]:
    try:
        with path.open("rb") as raw:
            encoding = json.detect_encoding(raw.read(4))
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(longest + 1), ""), 1):
                if _UNDECODED.search(line):
                    raise UnicodeError(f"line {number}: ")
                if len(line) > longest and not line.lstrip().startswith("["):
                    raise InputError(f"{label(path)}: line {number}: over the limit of 4 MiB.")
                yield line.lstrip("\ufeff")
    except OSError as error:
        raise InputError(f"{label(path)}: cannot be read: {error.strerror}.") from None
    except UnicodeError as error:
        line = "" if isinstance(error, UnicodeDecodeError) else str(error)
        raise InputError(
            f"{label(path)}: {line}not UTF-8 or UTF-16 text. Save the file as UTF-8."
        ) from None


def _check_depth(text: str, source: str) -> None:
    depth = 0
    for match in _BRACKETS.finditer(text):
        depth += {"[": 1, "{": 1, "]": -1, "}": -1}.get(text[match.start()], 0)
        if depth > MAX_DEPTH:
            raise InputError(f"{source}: nested deeper than the limit of {MAX_DEPTH} levels.")


class _BadToken(Exception):
    """The parser's hooks are not told their position, so they say what to look for."""

    def __init__(self, message: str, pattern: str) -> None:
        super().__init__(message)
        self.pattern = pattern


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value and not key.startswith("_"):
            raise _BadToken(
                f"{key}: given twice, as {show(found[key])} and {show(value)}. Keep one.",
                re.escape(f'"{key}"') + r"\s*:",
            )
        found[key] = value
    return found


def _finite(token: str) -> float:
    if not math.isfinite(number := float(token)):
        raise _BadToken(f"{token} is not a finite number. Use a number or null.", re.escape(token))
    return number
