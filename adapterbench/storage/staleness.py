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

from adapterbench.errors import InputError, show
from adapterbench.experiment.adapter import NOT_OF_THE_ADAPTER
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.loading import inspect_folder
from adapterbench.experiment.suite import EXPERIMENTS, absolute, at_or_below, experiment_name
from adapterbench.experiment.training import OF_TRAINING
from adapterbench.schema.result import Result
from adapterbench.storage.comparability import settings_of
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
    """Returns how the folder differs from the one that was measured, or None if it does not."""
    run = result.run_info
    if changes := list(_changed_settings(settings_of(result), experiment)):
        return ", ".join(changes[:3])
    if run.identity is None:
        return None if _same_adapter(run.peft_config or {}, experiment) else _PARTS["adapter"]
    for part, message in _PARTS.items():
        if identity.get(part) and identity[part] != run.identity.get(part):
            return message
    return None


def code_change(result: Result, packages: Mapping[str, str | None]) -> str | None:
    """Returns how the code that would be imported differs from that which measured, or None."""
    matches = result.generation_info.matches
    if matches and matches.rule is None:
        return "adapterbench marks answers differently now"
    then, now = code_of(result.meta_info.package_info), code_of(packages)
    for key in sorted(now, key=lambda key: (not key.endswith("-version"), key)):
        name = key.partition("-")[0]
        if then.get(key) and key.endswith("-version") and then[key] != now[key]:
            return f"{name} was {then[key]} and is {now[key]}"
    changed = {key.partition("-")[0] for key in now if then.get(key) != now[key]}
    if "adapterbench" in changed:
        return "adapterbench measures differently now"
    if changed:
        return f"the code of {min(changed)} has changed"
    return None


class Folders:
    """Finds the folder that a result was made from, and judges the result against it."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._read = cache(self._read_folder)

    def of(self, result: Result) -> Path | None:
        """Returns the folder that a result was made from.

        A result that a script filled in by hand names only its experiment, so it is found by name.
        """
        run = result.run_info
        if run.folder:
            return absolute(self._root / os.path.expanduser(run.folder))
        return self._by_name.get(run.unswept_name or "")

    def matches(self, result: Result) -> bool | None:
        """Returns whether a result matches its folder as it is now, whichever PEFT made it.

        Returns None if no folder stands for the result, as for a point of a sweep.
        """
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
    ignored = list(INCIDENTAL)
    if not experiment.trains:
        ignored.extend(OF_TRAINING)
    for key, value in without_local_paths(experiment.settings.to_dict(), experiment.root).items():
        old = recorded.get(key)
        # A result with more samples is still current. A budget of None is unlimited.
        is_a_limit = key in ("time_budget_s", "num_inference_runs")
        was_longer = is_a_limit and (old or math.inf) > (value or math.inf)
        if old != value and key not in ignored and not was_longer:
            yield f"{key} was {show(old, 40)} and is {show(value, 40)}"


def _same_adapter(recorded: Mapping[str, Any], experiment: Experiment) -> bool:
    """Compares the adapter's fields that the folder gives, for a result with no identity."""
    given = experiment.adapter.config if experiment.adapter else {}

    def plain(value: Any) -> Any:
        return sorted(value, key=str) if isinstance(value, list) else value

    fields = (key for key in given.keys() - set(NOT_OF_THE_ADAPTER) if given[key] is not None)
    return all(plain(recorded.get(key, given[key])) == plain(given[key]) for key in fields)
