"""Measures what a PEFT adapter costs at inference, against its base model."""

import importlib
from typing import TYPE_CHECKING, Any

from adapterbench.errors import InputError

if TYPE_CHECKING:
    from adapterbench.api import compare, measure, run
    from adapterbench.result import load

__all__ = ["InputError", "compare", "load", "measure", "run"]

_MODULE_OF = {
    "run": "adapterbench.api",
    "compare": "adapterbench.api",
    "measure": "adapterbench.api",
    "load": "adapterbench.result",
}


def __getattr__(name: str) -> Any:
    # The API is imported on first use, so that `--help` need not wait for numpy and pydantic.
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'adapterbench' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_OF[name]), name)
