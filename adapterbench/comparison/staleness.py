"""Is a result current? That is whether running its folder now would measure the same thing.

`comparability.py` answers another question: whether two results may be set side by side.
"""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from adapterbench.comparison.comparability import settings_of
from adapterbench.errors import InputError, show
from adapterbench.experiment import Experiment
from adapterbench.experiment.adapter import NOT_OF_THE_ADAPTER
from adapterbench.experiment.loading import inspect_folder
from adapterbench.experiment.suite import EXPERIMENTS, absolute, at_or_below, experiment_name
from adapterbench.experiment.training import OF_TRAINING
from adapterbench.schema.result import Result
from adapterbench.storage.fingerprint import (
    INCIDENTAL,
    Identity,
    code_of,
    identity_of,
    without_local_paths,
)

_PARTS = {
    "adapter": "the adapter's config has changed",
    "weights": "the adapter's weights have changed",
    "tokenizer": "the tokenizer or chat template has changed",
    "inputs": "the prompts or other inputs have changed",
    "base": "the base's files have changed",
}


def folder_change(result: Result, experiment: Experiment, identity: Identity) -> str | None:
    """How the folder differs from the one that was measured, if it does."""
    run = result.run_info
    if changes := list(_changed_settings(settings_of(result), experiment)):
        return ", ".join(changes[:3])
    if run.identity is None:
        return None if _same_adapter(run.peft_config or {}, experiment) else _PARTS["adapter"]
    known = (part for part in _PARTS if identity.get(part))
    return next((_PARTS[p] for p in known if identity[p] != run.identity.get(p)), None)


def code_change(result: Result, packages: Mapping[str, str | None]) -> str | None:
    """How the code that would be imported differs from that which measured, if it does."""
    then, now = code_of(result.meta_info.package_info), code_of(packages)
    for key in sorted(now, key=lambda key: (not key.endswith("-version"), key)):
        name = key.partition("-")[0]
        if then.get(key) and key.endswith("-version") and then[key] != now[key]:
            return f"{name} was {then[key]} and is {now[key]}"
    if names := {key.partition("-")[0] for key in now if then.get(key) != now[key]}:
        return (
            "adapterbench measures differently now"
            if "adapterbench" in names
            else f"the code of {min(names)} has changed"
        )
    return None


class Folders:
    """Finds the folder that a result was made from, and judges the result against it."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._read = cache(self._read_folder)

    def of(self, result: Result) -> Path | None:
        """A script that fills a result in by hand names only its experiment."""
        run = result.run_info
        if run.folder:
            return absolute(self._root / os.path.expanduser(run.folder))
        return self._by_name.get(run.unswept_name or "")

    def matches(self, result: Result) -> bool | None:
        """Whichever PEFT made it. None where no folder stands for it, as for a point of a sweep."""
        folder = self.of(result)
        if folder is None or not folder.is_dir() or result.run_info.sweep:
            return None
        read = self._read(folder)
        return bool(read and not folder_change(result, *read))

    @cached_property
    def _by_name(self) -> dict[str, Path]:
        with suppress(InputError):
            return {experiment_name(f): f for f in at_or_below(self._root / EXPERIMENTS)}
        return {}

    def _read_folder(self, folder: Path) -> tuple[Experiment, Identity] | None:
        experiment, problems = inspect_folder(folder, (), trust_remote_code=False, fetch=False)
        return (experiment, identity_of(experiment)) if experiment and not problems else None


def _changed_settings(recorded: Mapping[str, Any], experiment: Experiment) -> Iterator[str]:
    idle = (*INCIDENTAL, *(() if experiment.trains else OF_TRAINING))
    for key, value in without_local_paths(experiment.settings.to_dict(), experiment.root).items():
        old = recorded.get(key)
        was_longer = key == "time_budget_s" and (old or math.inf) > (value or math.inf)
        if old != value and key not in idle and not was_longer:
            yield f"{key} was {show(old, 40)} and is {show(value, 40)}"


def _same_adapter(recorded: Mapping[str, Any], experiment: Experiment) -> bool:
    """For a result with no identity, by the fields that the folder gives."""
    given = experiment.adapter.config if experiment.adapter else {}

    def plain(value: Any) -> Any:
        return sorted(value, key=str) if isinstance(value, list) else value

    fields = (key for key in given.keys() - set(NOT_OF_THE_ADAPTER) if given[key] is not None)
    return all(plain(recorded.get(key, given[key])) == plain(given[key]) for key in fields)
