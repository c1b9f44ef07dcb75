"""Finds the adapters that a command line names, and gives each a name of its own."""

import atexit
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from adapterbench.errors import InputError, show
from adapterbench.experiment import Experiment, load_experiment
from adapterbench.experiment.adapter import holds_adapter
from adapterbench.experiment.hub import HUB_ID
from adapterbench.experiment.jsonfile import label
from adapterbench.experiment.layers import Layer
from adapterbench.experiment.suite import (
    ADAPTER_FILE,
    PARAMS_FILE,
    absolute,
    at_or_below,
    experiment_name,
)
from adapterbench.stats.samples import BASE
from adapterbench.storage.repository import repository


@dataclass(frozen=True)
class Given:
    """A candidate from the command line, with its experiment or the reason why it has none."""

    source: str
    """Where it comes from, as the user would type it."""
    names: tuple[str, ...]
    """Its possible names, shortest first. The first that is free is taken."""
    experiment: Experiment | None
    error: str | None = None


def load_candidates(
    paths: Sequence[str], overrides: Sequence[Layer], trust_remote_code: bool
) -> dict[str, Given]:
    """Returns the candidates by name.

    A path that leads nowhere is an error, while a faulty folder is only a failed candidate.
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


def _try_loading(source: str, names: tuple[str, ...], load: Callable[[], Experiment]) -> Given:
    try:
        experiment = load()
    except InputError as error:
        return Given(source, names, experiment=None, error=" ".join(str(error).splitlines()))
    if experiment.adapter is None:
        return Given(source, names, experiment=None, error=f"{source}: has no adapter to compare.")
    return Given(source, names, experiment)


def _is_hub_id(path: str) -> bool:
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
    """Yields for each candidate its first name that no other has at the same depth.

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
