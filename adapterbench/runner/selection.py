"""Finds and loads the experiments that a command line names."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from adapterbench.errors import InputError, raise_all
from adapterbench.experiment import suite
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.loading import load_experiment
from adapterbench.experiment.method_comparison import twins
from adapterbench.experiment.sweep import Point
from adapterbench.files import label
from adapterbench.settings.layers import Layer
from adapterbench.settings.scoring import ScoringOptions
from adapterbench.storage.naming import result_names
from adapterbench.storage.provenance import git_state
from adapterbench.storage.repository import repository


@dataclass(frozen=True)
class Selection:
    experiments: list[Experiment]
    refused: dict[str, str]
    """Why an experiment, by name, cannot run."""
    is_suite: bool
    """False for one experiment that was named by its own folder."""
    notes: Sequence[str] = ()


def select(
    paths: Sequence[str],
    overrides: Sequence[Layer],
    points: Sequence[Point],
    changed: str | None,
    trust_remote_code: bool,
    for_training: bool = False,
) -> Selection:
    """Loads the experiments at `paths`, once for each point of the sweep.

    All are read before any is run, so that a mistake in the last one is reported at once.
    """
    folders = suite.find_experiments(paths or whole_suite())
    named = [suite.absolute(path) for path in paths]
    alone = len(folders) == 1 and all(path.is_relative_to(folders[0]) for path in named)
    if changed is not None:
        folders = changed_folders(folders, changed)
    # Folders that differ only in their training do the same work at inference.
    groups = [[folder] for folder in folders] if for_training else twins(folders)
    folders = [first for first, *_ in groups]
    notes = [
        f"{label(twin)} differs from {label(first)} only in its training, and shares its result."
        for first, *others in groups
        for twin in others
    ]
    experiments = []
    refused = {}
    names = result_names(folders)
    states = {root: git_state(root) for root in set(map(suite.suite_root, folders))}
    for folder in folders:
        for point in points:
            try:
                loaded = load_experiment(folder, [*overrides, *point.layers], trust_remote_code)
                loaded = replace(loaded, name=names[folder], git=states[loaded.root])
                experiments.append(point.mark(loaded))
            except InputError as error:
                refused[point.name(names[folder])] = str(error)
    if refused and not experiments:
        raise InputError("\n".join(dict.fromkeys(refused.values())))
    is_sweep = bool(points[0].values)
    is_suite = not (alone and named) or changed is not None or is_sweep
    if not for_training:
        experiments = [replace(each, is_in_a_suite=is_suite) for each in experiments]
    return Selection(experiments=experiments, refused=refused, is_suite=is_suite, notes=notes)


def with_scoring(experiments: Sequence[Experiment], scoring: ScoringOptions) -> list[Experiment]:
    """Gives the options to each experiment that scores answers. Raises if there is none."""
    found = []
    errors = []
    for experiment in experiments:
        try:
            found.append(experiment.scored_with(scoring))
        except InputError as error:
            errors.append(error)
            found.append(replace(experiment, warnings=[*experiment.warnings, str(error)]))
    if len(errors) == len(experiments):
        raise_all(errors[:1])
    return found


def whole_suite() -> list[str]:
    """Returns the paths to use if the command line names none: the suite's experiments folder."""
    return [label(suite.current_suite() / suite.EXPERIMENTS)]


def changed_folders(folders: Sequence[Path], ref: str) -> list[Path]:
    """Returns the folders in which a file has changed since the git ref."""
    touched: set[Path] = set()
    for root in dict.fromkeys(map(suite.suite_root, folders)):
        try:
            with repository(root) as repo:
                files = repo.changed_since(repo.require_commit(ref))
        except InputError as error:
            raise InputError(f"--changed: {error}") from error
        touched.update(place for file in files for place in (file, *file.parents))
    return [
        folder
        for folder in folders
        if {folder.resolve(), folder.parent.resolve() / folder.name} & touched
    ]
