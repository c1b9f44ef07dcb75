"""Where a suite keeps its results, and the checks that keep a path inside the suite.

Every read and write on behalf of an experiment folder goes through these checks.
"""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from adapterbench.errors import InputError
from adapterbench.files import label

TRACKED = "results"
"""The folder of the results that are meant to be committed."""
TEMPORARY = "temporary_results"
CANCELLED = "cancelled_results"
RESULT_FOLDERS = (TRACKED, TEMPORARY, CANCELLED)

TRAINING_DEFAULTS = "default_training_params.json"
"""The file that marks a suite as one of PEFT's method comparisons."""
INFERENCE_RESULTS = "inference_results"
"""The folder for our results in such a suite."""

# The one subfolder that a tokenizer reads.
_TEMPLATES = "additional_chat_templates"


def is_method_comparison(root: Path) -> bool:
    """Checks whether a suite is one of PEFT's method comparisons, whose `results/` are not ours."""
    return os.path.isfile(root / TRAINING_DEFAULTS)


def result_folder(root: Path, kind: str) -> Path:
    """Returns the suite's folder for results of one kind, which is one of `RESULT_FOLDERS`."""
    if not is_method_comparison(root):
        return root / kind
    if kind == TRACKED:
        return root / INFERENCE_RESULTS
    return root / INFERENCE_RESULTS / kind


def is_inside(path: Path, roots: Iterable[Path]) -> bool:
    """Checks whether a path lies inside one of the roots, once links are followed."""
    return any(Path(os.path.realpath(path)).is_relative_to(os.path.realpath(r)) for r in roots)


def require_inside(path: Path, roots: Iterable[Path], place: str) -> None:
    """Raises `InputError` if a path leads outside the roots.

    Experiment folders come from strangers, so they may not reach other files of this machine.
    """
    if not is_inside(path, roots):
        raise InputError(f"{place}: leads outside the suite. Copy the file into the suite.")


def require_files_inside(folder: Path, roots: Sequence[Path], subfolders: bool = False) -> None:
    """Raises `InputError` if any file of a folder leads outside the roots.

    This is for a folder from which a library reads whichever files it likes.
    """
    for entry in folder.iterdir():
        if not entry.is_dir():
            require_inside(entry, roots, label(entry))
        elif subfolders or entry.name == _TEMPLATES:
            require_inside(entry, roots, label(entry))
            require_files_inside(entry, roots)


def require_results_inside(root: Path) -> None:
    for folder in (result_folder(root, kind) for kind in RESULT_FOLDERS):
        if not is_inside(folder, [root]):
            raise InputError(
                f"{label(folder)}: leads outside the suite, and results would be written there. "
                f"Remove the link, or if it is yours, run from inside {label(root)}."
            )
