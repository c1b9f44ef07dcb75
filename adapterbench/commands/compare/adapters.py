"""Finds and names the adapters of a command line, and checks that they do equal work."""

import atexit
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from adapterbench.data.attachments import MEDIA
from adapterbench.errors import InputError, show
from adapterbench.experiment.adapter import holds_adapter
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.loading import load_experiment
from adapterbench.experiment.sources import FILE_SETTINGS
from adapterbench.experiment.suite import (
    ADAPTER_FILE,
    PARAMS_FILE,
    absolute,
    at_or_below,
    experiment_name,
)
from adapterbench.experiment.training import OF_TRAINING
from adapterbench.files import label
from adapterbench.hub import HUB_ID
from adapterbench.settings.config import BenchmarkConfig
from adapterbench.settings.layers import Layer
from adapterbench.stats.samples import BASE
from adapterbench.storage.comparability import NOT_THE_WORK
from adapterbench.storage.fingerprint import base_digest, identity_of
from adapterbench.storage.repository import repository


@dataclass(frozen=True)
class Given:
    """An adapter from the command line, with its experiment or the reason why it has none."""

    source: str
    """Where it comes from, as the user would type it."""
    names: tuple[str, ...]
    """Its possible names, shortest first. The first that is free is taken."""
    experiment: Experiment | None
    error: str | None = None


def load_adapters(
    paths: Sequence[str], overrides: Sequence[Layer], trust_remote_code: bool
) -> dict[str, Given]:
    """Returns the adapters that the paths lead to, by the name of each one's arm.

    A path that leads nowhere is an error, while a faulty folder is only a skipped arm.
    """
    load = partial(load_experiment, overrides=overrides, trust_remote_code=trust_remote_code)
    found = []
    for path in paths:
        if ":" in path and not os.path.exists(absolute(path)):
            found.append(_from_git(path, load))
        elif _is_hub_id(path):
            adapter_id, _, revision = path.partition("@")
            named = {"adapter_id": adapter_id, "adapter_revision": revision or None}
            folder = _scratch()
            experiment = load(folder, overrides=[*overrides, Layer("compare", named, folder)])
            found.append(Given(source=path, names=(path,), experiment=experiment))
        else:
            folders = at_or_below(absolute(path))
            if len(paths) == len(folders) == 1:
                # A lone folder may be a Trainer's final adapter, with its checkpoints below it.
                folders += filter(holds_adapter, folders[0].glob("checkpoint-*"))
            for folder in sorted(folders, key=_in_natural_order):
                source = path if folder == absolute(path) else label(folder)
                tails = (Path(*folder.parts[-n:]).as_posix() for n in range(2, len(folder.parts)))
                names = (experiment_name(folder), *tails)
                found.append(_try_loading(source, names, partial(load, folder)))
    return dict(zip(_distinct_names([given.names for given in found]), found, strict=True))


def repeated_weights(given: Mapping[str, Given]) -> dict[str, str]:
    """Returns, for each trained adapter that repeats an earlier one, the name of that one.

    A Trainer's final adapter is a copy of its last or its best checkpoint. If all are the same,
    none is returned, so that there is still something to compare.
    """
    first_with: dict[object, str] = {}
    repeated = {}
    for name, each in given.items():
        if each.experiment and each.experiment.adapter and each.experiment.adapter.weights:
            identity = identity_of(each.experiment)
            twin = first_with.setdefault((identity["weights"], identity["adapter"]), name)
            if twin != name:
                repeated[name] = twin
    return repeated if len(given) - len(repeated) > 1 else {}


def _try_loading(source: str, names: tuple[str, ...], load: Callable[[], Experiment]) -> Given:
    try:
        experiment = load()
    except InputError as error:
        return Given(source, names, experiment=None, error=" ".join(str(error).splitlines()))
    if experiment.adapter is None:
        return Given(source, names, experiment=None, error=f"{source}: has no adapter to compare.")
    return Given(source, names, experiment)


def _is_hub_id(path: str) -> bool:
    """Returns whether the path reads as OWNER/NAME[@REVISION], and OWNER is no local path."""
    owner, *rest = path.partition("@")[0].split("/")
    plain = all(HUB_ID.fullmatch(part) for part in (owner, *rest))
    return bool(rest) and plain and not os.path.exists(owner)


def _from_git(given: str, load: Callable[..., Experiment]) -> Given:
    """Loads REF:PATH, which is the folder as it was at that commit, in the suite as it is now."""
    ref, _, path = given.partition(":")
    home = absolute(path)
    with repository(Path.cwd()) as repo:
        commit = repo.require_commit(ref, "is no folder or git ref")
        folder = _scratch() / home.name
        repo.export(commit, str(home), folder)
    if not any((folder / name).is_file() for name in (ADAPTER_FILE, PARAMS_FILE)):
        raise InputError(f"{ref} has no experiment at {show(path, 200)}. Check the path.")
    name = f"{experiment_name(home)}@{commit[:7] if commit.startswith(ref) else ref}"
    found = _try_loading(given, (name,), partial(load, folder, home=home))
    if found.error:
        # The error should name what the user typed, and not the scratch folder.
        return replace(found, error=found.error.replace(label(folder), given))
    return found


def _scratch() -> Path:
    """Returns a new folder that lasts until this process exits, so that the worker can read it."""
    folder = tempfile.mkdtemp(prefix="adapterbench-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _in_natural_order(folder: Path) -> str:
    """Returns a sort key by which checkpoint-500 comes before checkpoint-1000."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), str(folder))


def _distinct_names(choices: list[tuple[str, ...]]) -> Iterator[str]:
    """Yields for each arm the first of its names that no other has at the same place in its list.

    A name that is still taken gets a number, as in "lora #2".
    """
    seen = Counter([BASE])
    for names in choices:
        rivals = [other for other in choices if other != names]
        free = (
            name
            for depth, name in enumerate(names)
            if name != BASE and all(other[depth : depth + 1] != (name,) for other in rivals)
        )
        name = next(free, names[-1])
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name} #{seen[name]}"


def require_equal_work(first: Experiment, other: Experiment) -> None:
    """Raises `InputError` for the first setting by which two arms do different work."""
    for key in _differing(first, other):
        problem = "have different bases" if key in ("model_id", "revision") else "do different work"
        values = [show(_value(side, key), 120) for side in (first, other)]
        if values[0] == values[1]:
            how = f"{key} names files that differ"
        else:
            how = f"{key} is {values[0]} for the one and {values[1]} for the other"
        raise InputError(
            f"{first.name} and {other.name} {problem}: {how}. Compare them apart, or give all "
            f"one value with --set {key}=..."
        )


def unused_settings(first: Experiment, other: Experiment) -> Iterator[str]:
    """Yields a warning for each setting of how to measure in which `other` differs from `first`.

    One lockstep is measured in one way, which is the first arm's.
    """
    for key in BenchmarkConfig.with_role("measuring"):
        if key == "arms":
            continue
        value = _value(first, key)
        if value != _value(other, key):
            yield (
                f"{key}: {show(_value(other, key))} of {other.name} is not used. All are measured "
                f"with the {show(value)} of {first.name}."
            )


def _differing(first: Experiment, other: Experiment) -> Iterator[str]:
    """Yields the settings that give the two a different base or different work."""
    if (base_digest(first) or first.model) != (base_digest(other) or other.model):
        yield "model_id"
    # Two folders may each hold a copy of a file, so files are compared by their contents.
    ignored = [*NOT_THE_WORK, *FILE_SETTINGS]
    if not first.trains:
        ignored += OF_TRAINING
    for key in BenchmarkConfig.model_fields:
        if key not in ignored and _value(first, key) != _value(other, key):
            yield key
    if _inputs(first) != _inputs(other):
        causes = ("dataset", "prompts_file", "seed", "answer_samples")
        in_use = "dataset" if first.settings.dataset else "prompts_file"
        yield next((key for key in causes if _value(first, key) != _value(other, key)), in_use)
    yield from (key for key in MEDIA if first.attachments.get(key) != other.attachments.get(key))


def _inputs(experiment: Experiment) -> object:
    dataset = experiment.settings.dataset
    length_limits = dataset.length_limits if dataset else None
    return experiment.prompts, list(experiment.examples), length_limits


def _value(experiment: Experiment, key: str) -> Any:
    value = experiment.settings.to_dict()[key]
    if key == "revision" and not value:
        return "main"
    return value
