"""Reads JSON and text as people save them, within limits, and writes JSON that diffs well."""

import ast
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import rapidjson

from adapterbench.errors import InputError, show
from adapterbench.files import MIB, label

MAX_CONFIG_BYTES = MAX_LINE = 4 * MIB
MAX_DEPTH = 32
_LENIENT = rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS

# A byte that could not be decoded, as "surrogateescape" keeps it, or a NUL.
_UNDECODED = re.compile("[\udc80-\udcff\x00]")
# Strings and comments are matched first, so that nothing inside one is changed.
_PYTHON_CONSTANTS = re.compile(
    r'"(?:[^"\\\n]++|\\.)*+"?|//[^\n]*|/\*.*?(?:\*/|\Z)|\b(?:True|False|None)\b', re.DOTALL
)
_AS_JSON = {"True": "true", "False": "false", "None": "null"}
_HINTS = {
    "'": "JSON strings take double quotes.",
    **dict.fromkeys("\u201c\u201d\u2018\u2019", 'Replace curly quotes with straight ones (").'),
    "\u00a0": "Replace the no-break space with a plain one.",
    "#": 'For a comment, use // or a key that starts with "_".',
}


def whole(value: Any) -> Any:
    """Turns a float such as 8.0 into an int, since some tools write whole numbers that way."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def read_json(
    path: Path, max_bytes: int = MAX_CONFIG_BYTES, parse: Callable[[str, str], Any] | None = None
) -> Any:
    if not path.is_file():
        problem = "not a regular file" if path.exists() else "no such file"
        raise InputError(f"{label(path)}: {problem}. Check the path.")
    if path.stat().st_size > max_bytes:
        raise InputError(f"{label(path)}: larger than the limit of {max_bytes // MIB} MiB.")
    text = "".join(read_lines(path, max_bytes))
    parser = parse or parse_json
    return parser(text, label(path))


def read_object(path: Path, max_bytes: int = MAX_CONFIG_BYTES) -> dict[str, Any]:
    value = read_json(path, max_bytes)
    if not isinstance(value, dict):
        raise InputError(f'{label(path)}: expected an object, {{"key": ...}}, not {show(value)}.')
    return value


def parse_json(text: str, source: str) -> Any:
    """Parses JSON, and also takes comments, trailing commas and Python's constants."""
    text = _PYTHON_CONSTANTS.sub(lambda found: _AS_JSON.get(found[0], found[0]), text)
    try:
        value = _Decoder(number_mode=rapidjson.NM_NONE, parse_mode=_LENIENT)(text)
        _require_shallow(value, MAX_DEPTH)
    except RecursionError:
        raise InputError(f"{source}: nested deeper than the limit of {MAX_DEPTH} levels.") from None
    except _GivenTwice as error:
        key, first, second = error.args
        numbers = (n for n, line in enumerate(text.split("\n"), 1) if f'"{key}"' in line)
        lines = " and ".join(map(str, islice(numbers, 5)))
        problem = f"{key}: given twice, as {show(first)} and {show(second)}. Keep one."
        raise InputError(f"{source}: line {lines}: {problem}") from None
    except ValueError as error:
        raise InputError(f"{source}: {_explain_parse_error(str(error), text)}") from None
    return value


def object_or_list_in(text: str, allow_python: bool = True) -> dict[Any, Any] | list[Any] | None:
    """Returns the object or list that a text spells, or None if it spells neither.

    A table's cell holds one as JSON, or as Python writes it if pandas saved the table.
    """
    text = text.strip()
    if not text.startswith(("{", "[")):
        return None
    for parse in (json.loads, ast.literal_eval) if allow_python else (json.loads,):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(text)
            if isinstance(value, dict | list):
                # This refuses what only Python can hold, such as a set.
                json.dumps(value, sort_keys=True)
                return value
    return None


def read_lines(path: Path, longest: int = MAX_LINE) -> Iterator[str]:
    """Yields the lines of a text file, in whichever Unicode encoding it was saved."""
    try:
        with path.open("rb") as raw:
            encoding = json.detect_encoding(raw.read(4))
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(longest + 1), ""), 1):
                if _UNDECODED.search(line):
                    raise UnicodeError(f"line {number}: ")
                if len(line) > longest and not line.lstrip().startswith("["):
                    limit = f"the limit of {longest // MIB} MiB"
                    raise InputError(f"{label(path)}: line {number}: over {limit}.")
                yield line.lstrip("\ufeff")
    except OSError as error:
        raise InputError(f"{label(path)}: cannot be read: {error.strerror}.") from None
    except UnicodeError as error:
        line = "" if isinstance(error, UnicodeDecodeError) else str(error)
        raise InputError(
            f"{label(path)}: {line}not UTF-8 or UTF-16 text. Save the file as UTF-8."
        ) from None


class _GivenTwice(Exception):
    """An object gives one key two different values. The arguments are the key and both values."""


class _Decoder(rapidjson.Decoder):
    """Refuses a key that is given twice with different values. rapidjson calls both methods."""

    def start_object(self) -> list[tuple[str, Any]]:
        return []

    def end_object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if found.get(key, value) != value and not key.startswith("_"):
                raise _GivenTwice(key, found[key], value)
            found[key] = value
        return found


def _require_shallow(value: Any, levels: int) -> None:
    """Raises `RecursionError` if a value is nested more than `levels` deep."""
    if isinstance(value, dict | list):
        if not levels:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _require_shallow(item, levels - 1)


def _explain_parse_error(error: str, text: str) -> str:
    """Rewords the parser's error with a hint, and a line and column in place of a byte offset."""
    found = re.fullmatch(r"Parse error at offset (\d+): (.+)", error)
    if not found:
        return f"{error}."
    offset, reason = found.groups()
    if "empty" in reason:
        return "the file is empty. It needs a JSON object, such as {}."
    before = text.encode()[: int(offset)].decode(errors="ignore")
    line = before.count("\n") + 1
    column = len(before) - before.rfind("\n")
    rest = text[len(before) :]
    hint = _HINTS.get(rest[:1], "Fix the JSON there.")
    if number := re.match("NaN|Infinity", rest):
        hint = f"{number[0]} is not a finite number. Use a number or null."
    if "integer" in reason:
        hint = "It has too many digits."
    return f"line {line}, column {column}: {reason.rstrip('.')}. {hint}"


def encode(document: dict[str, Any]) -> str:
    """Returns indented JSON, with each array of numbers on one line."""
    return _encode(document, "") + "\n"


def _encode(value: Any, indent: str) -> str:
    inner = indent + "  "
    if isinstance(value, dict) and value:
        lines = [f"{inner}{_plain(key)}: {_encode(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and not _numeric(value):
        return "[\n" + ",\n".join(inner + _encode(item, inner) for item in value) + f"\n{indent}]"
    return _plain(value)


def _numeric(value: Any) -> bool:
    """Returns whether a value is a number, or a list that holds only numbers at any depth."""
    return all(map(_numeric, value)) if isinstance(value, list) else isinstance(value, int | float)


def _plain(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
