"""Finds experiment folders, their suite and their names."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from adapterbench.errors import InputError, raise_all, suggest
from adapterbench.experiment.weight_files import WEIGHT_FILES, diffusion_loras, weight_files
from adapterbench.files import label

EXPERIMENTS = "experiments"
ADAPTER_FILE = "adapter_config.json"
PARAMS_FILE = "benchmark_params.json"
SUITE_PROMPTS = "configs/prompts.json"


def absolute(path: str | os.PathLike[str]) -> Path:
    """Returns an absolute path without following links.

    A linked experiment thus keeps the name and the suite of its link.
    """
    return Path(os.path.abspath(os.path.expanduser(path)))


def suite_root(folder: Path) -> Path:
    """Returns the parent of the nearest `experiments/` above, or else the working directory."""
    top = _experiments_folder(folder)
    return top.parent if top else Path.cwd()


def current_suite() -> Path:
    """Returns the suite of the working directory, for a command that names no experiment."""
    here = Path.cwd()
    for folder in (here, *here.parents):
        if (folder / EXPERIMENTS).is_dir():
            return folder
        if (folder / ".git").exists():
            break
    return here


def experiment_name(folder: Path) -> str:
    """Returns "lora--r8" for experiments/lora/r8, and the folder's own name outside a suite."""
    top = _experiments_folder(folder)
    if top is None:
        return folder.name
    method, *rest = folder.relative_to(top).parts
    return f"{method}--{'-'.join(rest)}" if rest else method


def find_experiments(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Returns the experiment folders at or below the paths, each once."""
    folders = list(dict.fromkeys(found for path in paths for found in at_or_below(absolute(path))))
    raise_all(name_clashes(folders))
    return folders


def with_siblings(folders: list[Path]) -> list[Path]:
    """Returns the folders, followed by the other experiments of their suites."""
    tops = {top for folder in folders if (top := _experiments_folder(folder))}
    return list(dict.fromkeys([*folders, *(f for top in sorted(tops) for f in _walk(top))]))


def name_clashes(folders: list[Path]) -> Iterator[InputError]:
    """Yields an error for each experiment that would have the same name as one of `folders`."""

    def key(folder: Path) -> tuple[Path, str]:
        # Names that differ only in case are one file on Windows and macOS.
        return suite_root(folder), experiment_name(folder).casefold()

    # Outside a suite, folders of one name get longer names instead.
    folders = [folder for folder in folders if in_a_suite(folder)]
    owners = {key(folder): folder for folder in folders}
    # A folder that is not being run would still have its result replaced.
    for folder in with_siblings(folders):
        owner = owners.get(key(folder), folder)
        if owner != folder:
            yield InputError(
                f"{label(folder)} and {label(owner)} would both be named "
                f"{experiment_name(folder)}. Rename one of them."
            )


def in_a_suite(folder: Path) -> bool:
    return _experiments_folder(folder) is not None


def _experiments_folder(folder: Path) -> Path | None:
    return next((parent for parent in folder.parents if parent.name == EXPERIMENTS), None)


def at_or_below(path: Path) -> list[Path]:
    """Returns the experiments at or below a path. Raises `InputError` if there are none."""
    if path.name in (ADAPTER_FILE, PARAMS_FILE, *WEIGHT_FILES) and os.path.isfile(path):
        path = path.parent
    if not os.path.exists(path):
        near = next(parent for parent in path.parents if os.path.isdir(parent))
        wanted = path.relative_to(near).parts[0]
        # `os.walk` yields (folder, subfolders, files), or nothing if the folder cannot be read.
        subfolders: list[str] = next(os.walk(near), ("", [], []))[1]
        hint = suggest(wanted, subfolders, "Check the path.")
        raise InputError(f"{label(path)}: no such folder. {hint}")
    if not path.is_dir():
        if diffusion_loras(path):
            return [path]
        raise InputError(f"{label(path)}: not a folder. Give the folder that holds {ADAPTER_FILE}.")
    if found := _walk(path):
        return found
    weights = weight_files(path)
    what = f" to say what {weights[0].name} holds" if weights else ""
    raise InputError(f"{label(path)}: no {ADAPTER_FILE} in or below this folder{what}. Add one.")


def _walk(top: Path) -> list[Path]:
    """Returns the experiment folders at or below `top`, which may be none."""
    found, with_params = [], []
    for folder, children, files in os.walk(top):
        children[:] = sorted(child for child in children if not child.startswith("."))
        if ADAPTER_FILE in files or diffusion_loras(Path(folder)):
            found.append(Path(folder))
            # What lies inside an experiment, such as a Trainer's checkpoints, belongs to it.
            children.clear()
        elif PARAMS_FILE in files:
            with_params.append(Path(folder))
    # Settings alone are an experiment too: they may name an adapter_id, or compare quantization.
    above = {parent for folder in found for parent in folder.parents}
    return sorted([*found, *(folder for folder in with_params if folder not in above)])
