"""Opens a result of any version."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from adapterbench.errors import InputError, first_line, show
from adapterbench.results.format import SCHEMA_VERSION, BenchmarkResult
from adapterbench.results.store import RESULT_FOLDERS


def _from_unversioned(document: dict[str, Any], path: Path) -> None:
    """PEFT's text generation benchmark writes a subset of version 1, named only by its file."""
    document["run_info"].setdefault("experiment_name", path.stem)
    # Nothing says where it was measured, so saving it must never route it to results/.
    document["run_info"].setdefault("overridden", True)


MIGRATIONS: dict[int, Callable[[dict[str, Any], Path], None]] = {0: _from_unversioned}
"""Each entry lifts a document, in place, from its version to the next."""


def load(path: str | os.PathLike[str]) -> BenchmarkResult:
    """Reads a result file."""
    file = Path(path)
    try:
        document = json.loads(file.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON: {first_line(error)}.") from None
    if not isinstance(document, dict) or not isinstance(document.get("run_info"), dict):
        raise InputError(f"{path}: not a result: it has no run_info.")
    version = document.get("schema_version", 0)
    if type(version) is not int or not 0 <= version <= SCHEMA_VERSION:
        raise InputError(
            f"{path}: schema_version: {show(version)} is unknown to this release, which reads up "
            f"to {SCHEMA_VERSION}. Upgrade adapterbench."
        )
    for step in range(version, SCHEMA_VERSION):
        MIGRATIONS[step](document, file)
    try:
        result = BenchmarkResult.model_validate(document | {"schema_version": SCHEMA_VERSION})
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        raise InputError(f"{path}: {field}: {problem['msg']}. The file is damaged.") from None
    if (folder := file.absolute().parent).name in RESULT_FOLDERS:
        result._root = folder.parent
    return result
