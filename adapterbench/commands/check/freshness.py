"""Warns of tracked results, those kept in git, that are missing, stale or orphaned.

These are not errors, since a contributor's new folder has no result yet.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from adapterbench.errors import InputError
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.paths import TRACKED, is_method_comparison, result_folder
from adapterbench.experiment.suite import experiment_name
from adapterbench.files import label
from adapterbench.storage.fingerprint import identity_of
from adapterbench.storage.naming import with_result_name
from adapterbench.storage.reading import read_result
from adapterbench.storage.result_sets import json_files
from adapterbench.storage.routing import file_stem
from adapterbench.storage.staleness import code_change, folder_change

# Finds the reason in a warning from `result_warnings`.
_STALE = re.compile(r"is stale: (.+)\. Run ")
# If more warnings than this share a reason, they are folded into one.
_MAX_UNFOLDED = 3
# The results of these studies belong to no single experiment.
_STANDALONE_SUFFIXES = (".compare", ".versions", ".bisect")

Remakers = Mapping[str, Callable[[Experiment], Experiment]]
"""For each study's command, the function that turns an ordinary experiment into the study's."""


def result_warnings(
    folder: Path, experiment: Experiment, studies: Remakers, packages: Mapping[str, str | None]
) -> Iterator[str]:
    """Yields warnings for an experiment's tracked results that are missing, damaged or stale."""
    identity = identity_of(experiment)
    experiment = with_result_name(experiment)
    file = result_folder(experiment.root, TRACKED) / f"{experiment.name}.json"
    if not (file.exists() or is_method_comparison(experiment.root)):
        yield f"{label(folder)}: has no result in {TRACKED}/ yet. Run it on the branch main."
    commands = ["run", *studies] if experiment.adapter else ["run"]
    for command in commands:
        stored = file.with_name(f"{file_stem(experiment.name, command)}.json")
        try:
            result = read_result(label(stored)) if stored.exists() else None
        except InputError as error:
            yield str(error)
            continue
        if result and result.run_info.command == command:
            made_from = experiment
            if command != "run":
                made_from = studies[command](experiment).with_long_budget()
            change = folder_change(result, made_from, identity) or code_change(result, packages)
            if change:
                call = label(folder) if command == "run" else f"{command} {label(folder)}"
                yield f"{label(stored)}: is stale: {change}. Run {call} on main again."


def orphans(root: Path, folders: Sequence[Path], studies: Remakers) -> Iterator[str]:
    """Yields a warning for each tracked result that belongs to none of the folders."""
    commands = ("run", *studies)
    names = {file_stem(experiment_name(folder), c) for folder in folders for c in commands}
    for file in json_files(result_folder(root, TRACKED)):
        if file.stem not in names and not file.stem.endswith(_STANDALONE_SUFFIXES):
            yield f"{label(file)}: is orphaned: no experiment has its name. Remove or rename it."


def folded(warnings: Sequence[str]) -> list[str]:
    """Folds warnings that share a reason into one, if there are many of them.

    An upgrade, for example, makes every result stale.
    """
    reasons = [_reason(line) for line in warnings]
    common = {
        why: count for why, count in Counter(reasons).items() if why and count > _MAX_UNFOLDED
    }
    lines = [line for line, why in zip(warnings, reasons, strict=True) if why not in common]
    for why, count in common.items():
        first = warnings[reasons.index(why)]
        lines.append(_folded_warning(why, count, first))
    return lines


def _reason(warning: str) -> str:
    """Returns a warning without the parts that name its file or folder."""
    why = warning.partition(": ")[2]
    stale = _STALE.search(why)
    return stale[0] if stale else why


def _folded_warning(why: str, count: int, first: str) -> str:
    if stale := _STALE.search(why):
        return f"{count} results are stale: {stale[1]}. Run them on main again."
    return f"{first} So it is for {count - 1} more."
