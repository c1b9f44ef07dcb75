"""Opens a result of any version."""

import json
import os
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from adapterbench.errors import InputError, first_line, show
from adapterbench.schema.result import SCHEMA_VERSION, Result
from adapterbench.storage.migrations import MIGRATIONS, complete


class AnotherToolsFile(InputError):
    """The file is valid JSON but not a result, and must never be replaced by one."""


def read_result(path: str | os.PathLike[str]) -> Result:
    return parse(read_bytes(path), path)


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None


def parse(data: bytes, path: str | os.PathLike[str], step_times: bool = True) -> Result:
    """Returns the result that `data` holds, brought up to the current format.

    With `step_times=False` the step times are dropped. They are most of a file, and no view needs
    them.
    """
    try:
        document = json.loads(data, object_hook=None if step_times else _without_step_times)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON: {first_line(error)}.") from None
    if _is_another_tools(document):
        raise AnotherToolsFile(f"{path}: not a result of ours, but another tool's file.")
    if not isinstance(document, dict) or not isinstance(document.get("run_info"), dict):
        raise AnotherToolsFile(f"{path}: not a result: it has no run_info.")
    version = document.get("schema_version", 0)
    if type(version) is not int or not 0 <= version <= SCHEMA_VERSION:
        raise InputError(
            f"{path}: schema_version: {show(version)} is unknown to this release, which reads up "
            f"to {SCHEMA_VERSION}. Upgrade adapterbench."
        )
    for step in range(version, SCHEMA_VERSION):
        MIGRATIONS[step](document, Path(path))
    try:
        result = Result.model_validate(document | {"schema_version": SCHEMA_VERSION})
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        raise InputError(f"{path}: {field}: {problem['msg']}. The file is damaged.") from None
    complete(result)
    return result


def _without_step_times(section: dict[str, Any]) -> dict[str, Any]:
    if "order" in section and "step_times" in section:
        del section["step_times"]
        section.pop("slice_times", None)
        section.pop("waits", None)
    return section


def _is_another_tools(document: Any) -> bool:
    """Returns whether a document's sections show that another tool wrote it.

    A `run_info` proves nothing, since PEFT's comparison of methods writes one beside its
    `train_info`.
    """
    if not isinstance(document, dict):
        return False
    sections = set(document) - {"run_info", "meta_info"}
    return bool(sections) and sections.isdisjoint(Result.model_fields)
