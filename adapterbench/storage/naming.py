"""Names the results of folders outside `experiments/`, so that no two folders share one."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from adapterbench.errors import InputError
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.paths import RESULT_FOLDERS, result_folder
from adapterbench.experiment.suite import experiment_name, in_a_suite, suite_root
from adapterbench.storage.fingerprint import without_local_paths
from adapterbench.storage.reading import parse, read_bytes


def result_names(folders: Sequence[Path]) -> dict[Path, str]:
    """Returns the name of each folder's result.

    For example, runA/checkpoint-500 is named checkpoint-500, or runA--checkpoint-500 if another
    folder has that name.
    """
    return {folder: _name(folder, folders) for folder in folders}


def with_result_name(experiment: Experiment) -> Experiment:
    if experiment.folder is None:
        return experiment
    return replace(experiment, name=_name(experiment.folder, []))


def _name(folder: Path, others: Sequence[Path]) -> str:
    """Returns the name that a folder's results already have, or else the shortest free one."""
    if in_a_suite(folder):
        return experiment_name(folder)
    root = suite_root(folder)
    choices = _possible_names(folder)
    this = without_local_paths(str(folder), root)
    owners = {name: set(_owners(name, root)) for name in choices}
    rivals = {
        name.casefold() for other in others if other != folder for name in _possible_names(other)
    }
    used = (name for name in choices if owners[name] == {this})
    free = (name for name in choices if not owners[name] and name.casefold() not in rivals)
    return next(chain(used, free), choices[-1])


def _possible_names(folder: Path) -> list[str]:
    """Returns the names that a folder's result could have, the shortest first."""
    if in_a_suite(folder):
        return [experiment_name(folder)]
    return ["--".join(folder.parts[-count:]) for count in range(1, len(folder.parts))] or ["root"]


def _owners(name: str, root: Path) -> Iterator[str]:
    """Yields the folders whose results have this name. The oldest results record no folder."""
    for kind in RESULT_FOLDERS:
        for file in result_folder(root, kind).glob(f"{glob.escape(name)}[.+]*"):
            with suppress(InputError):
                run = parse(read_bytes(file), file, step_times=False).run_info
                if run.folder and name == run.unswept_name:
                    yield run.folder
