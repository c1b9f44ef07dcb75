"""Lifts a stored result to the current version of the format."""

from collections.abc import Callable
from pathlib import Path
from typing import Any


def _from_unversioned(document: dict[str, Any], path: Path) -> None:
    """PEFT's text generation benchmark writes a subset of version 1, named only by its file."""
    document["run_info"].setdefault("experiment_name", path.stem)
    # Nothing says where it was measured, so saving it must never route it to results/.
    document["run_info"].setdefault("overridden", True)


MIGRATIONS: dict[int, Callable[[dict[str, Any], Path], None]] = {0: _from_unversioned}
"""Each entry lifts a document, in place, from its version to the next."""
