"""Reads numbers, JSON and calls of tools out of text, so that they can be compared by value."""

import ast
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from fractions import Fraction
from typing import Any

from adapterbench.jsonfile import object_or_list_in

_NUMBER = re.compile(
    r"""(?P<minus>(?<![\w)])[-\u2212])? [$\u20ac\u00a3]?
    (?P<digits> \d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)? | \d+\.\d+ | \d+ | (?<!\w)\.\d+ )
    (?P<exponent> [eE][-+]?\d{1,3}(?!\d) )?
    (?: / (?P<divisor>[1-9]\d*) )?""",
    re.VERBOSE,
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
# A spreadsheet in many countries saves 2.5 as 2,5. With three digits, the comma marks thousands.
_DECIMAL_COMMA = re.compile(r"(-?\d+),(\d{1,2}|\d{4,})")
# There it also groups thousands, as in 1.250,5 or 1 250. A bare 1.250 stays a decimal.
_GROUPED = re.compile(r"-?\d{1,3}(?:(?:[ \u00a0\u202f]\d{3})+(?:[,.]\d+)?|(?:\.\d{3})+,\d+)")
_LONGEST_NUMBER = 1000

_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_ARGUMENT_IN_TAGS = re.compile(
    r"""(?: <parameter=(?P<a>[^>]+)> | <arg_key>(?P<b>.*?)</arg_key>\s*<arg_value>
          | <[\w:]*parameter\ name="(?P<c>[^"]+)"[^>]*> )
        (?P<value>.*?) </(?:[\w:]*parameter|arg_value)>""",
    re.VERBOSE | re.DOTALL,
)


def numbers_in(text: str) -> list[Fraction]:
    text = _LATEX_FRACTION.sub(r"\1/\2", text).replace("{,}", ",")
    if _GROUPED.fullmatch(text.strip()):
        separators = r"[\s.]" if "," in text else r"\s"
        text = re.sub(separators, "", text).replace(",", ".")
    elif _DECIMAL_COMMA.fullmatch(text.strip()):
        text = text.replace(",", ".")
    numbers = []
    for found in _NUMBER.finditer(text):
        if len(found[0]) <= _LONGEST_NUMBER:
            size = Fraction(found["digits"].replace(",", "") + (found["exponent"] or ""))
            size /= int(found["divisor"] or 1)
            numbers.append(-size if found["minus"] else size)
    return numbers


def as_number(text: str) -> Fraction | None:
    """Returns the number that a text is, but for a sign of currency or percent, or else None."""
    bare = _LATEX_FRACTION.sub(r"\1/\2", text).strip(" \n$%").removesuffix(".")
    if not any(layout.fullmatch(bare) for layout in (_NUMBER, _DECIMAL_COMMA, _GROUPED)):
        return None
    return next(iter(numbers_in(bare)), None)


def are_equal(one: Any, other: Any) -> bool:
    """Compares two JSON values. The order of keys does not count, and 1 is 1.0 but not true."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(are_equal(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(are_equal, one, other))
    return isinstance(one, bool) == isinstance(other, bool) and bool(one == other)


def fields_right(given: Any, expected: Any) -> dict[str, bool]:
    """Says for each field of an expected object whether it was given right, as in "to.city"."""
    if not isinstance(expected, dict):
        return {}
    found: dict[str, bool] = {}
    for key, value in expected.items():
        is_given = isinstance(given, dict) and key in given
        if isinstance(value, dict) and value:
            inner = fields_right(given[key] if is_given else None, value)
            found |= {f"{key}.{name}": is_right for name, is_right in inner.items()}
        else:
            found[str(key)] = is_given and are_equal(given[key], value)
    return found


def calls_in(text: str, tools: Collection[str]) -> list[dict[str, Any]]:
    """Returns the name and the arguments of each call of a tool, in any of the usual layouts.

    Some layouts write a bare name before the arguments. It is recognised if it is one of `tools`.
    """
    names = "|".join(map(re.escape, sorted(tools, key=len, reverse=True)))
    named = list(re.finditer(rf"(?<![\w-])({names})(?![\w-])", text))
    objects = list(_objects_in(text))
    if whole := [call for _, value in objects if (call := _as_call(value))]:
        return whole
    calls = []
    read_up_to = 0
    for name in named:
        # The name of a tool may also stand in the arguments of the call before.
        if name.start() >= read_up_to:
            arguments, length = _arguments_at_start(text[name.end() :], names)
            read_up_to = name.end() + length
            calls.append({"name": name[1], "arguments": arguments})
    return calls


def _objects_in(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each outermost JSON object in a text, with the place at which it ends."""
    start = text.find("{")
    while start >= 0:
        end = start + 1
        with suppress(ValueError, RecursionError):
            value, end = json.JSONDecoder().raw_decode(text, start)
            yield end, value
        start = text.find("{", end)


def _as_call(value: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the call that an object such as {"name": ..., "arguments": ...} stands for."""
    if isinstance(value.get("function"), dict):
        value = value["function"]
    key = next((key for key in _ARGUMENT_KEYS if key in value), None)
    if key is None or "name" not in value:
        return None
    arguments = value[key]
    if isinstance(arguments, str):
        arguments = object_or_list_in(arguments)
    return {"name": value["name"], "arguments": arguments}


def _arguments_at_start(text: str, names: str) -> tuple[Any, int]:
    """Returns the arguments that follow a tool's name, and the characters that they take."""
    if text.startswith("("):
        return _python_arguments(text)
    next_call = re.search(rf"(?:<function=|<tool_call>\s*|invoke name=.)(?:{names})", text)
    own_text = text[: next_call.start()] if next_call else text
    if tagged := list(_ARGUMENT_IN_TAGS.finditer(own_text)):
        pairs = ((each["a"] or each["b"] or each["c"], each["value"].strip()) for each in tagged)
        return {key: _json_or_text(value) for key, value in pairs}, tagged[-1].end()
    end, arguments = next(_objects_in(own_text), (0, {}))
    return arguments, end


def _python_arguments(text: str) -> tuple[Any, int]:
    """Reads arguments such as (city="Oslo", days=2). It gives None for any that are not valid."""
    for closing in re.finditer(r"\)", text):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            call = ast.parse(f"f{text[: closing.end()]}", mode="eval").body
            if isinstance(call, ast.Call) and not call.args:
                values = {each.arg: _python_value(each.value) for each in call.keywords}
                return values, closing.end()
    return None, 0


def _python_value(node: ast.expr) -> Any:
    # Some templates write JSON's true, false and null inside a call in Python's layout.
    return json.loads(node.id) if isinstance(node, ast.Name) else ast.literal_eval(node)


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
