"""JSON that reads well in `git diff`."""

import json
from typing import Any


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
