"""Tracked results that are missing, stale or orphaned. A contributor's folder has none yet."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from adapterbench.comparison.result_sets import json_files
from adapterbench.comparison.staleness import code_change, folder_change
from adapterbench.errors import InputError
from adapterbench.experiment import Experiment
from adapterbench.experiment.jsonfile import label
from adapterbench.experiment.paths import TRACKED, is_method_comparison, result_folder
from adapterbench.experiment.suite import experiment_name
from adapterbench.storage.fingerprint import identity_of
from adapterbench.storage.naming import with_result_name
from adapterbench.storage.reading import read_result
from adapterbench.storage.routing import file_stem

_STALE = re.compile(r"is stale: (.+)\. Run ")
_MOST_APART = 3
_OF_NO_ONE_EXPERIMENT = (".compare", ".versions", ".bisect")
Remakers = Mapping[str, Callable[[Experiment], Experiment]]
"""By command: what makes a study's experiment of an ordinary one."""


def result_warnings(
    folder: Path, experiment: Experiment, studies: Remakers, packages: Mapping[str, str | None]
) -> Iterator[str]:
    experiment, identity = with_result_name(experiment), identity_of(experiment)
    file = result_folder(experiment.root, TRACKED) / f"{experiment.name}.json"
    if not (file.exists() or is_method_comparison(experiment.root)):
        yield f"{label(folder)}: has no result in {TRACKED}/ yet. A run on main makes one."
    for command in ("run", *(studies if experiment.adapter else ())):
        stored = file.with_name(f"{file_stem(experiment.name, command)}.json")
        try:
            result = read_result(label(stored)) if stored.exists() else None
        except InputError as error:
            yield str(error)
            continue
        if result and result.run_info.command == command:
            made_from = (
                experiment if command == "run" else studies[command](experiment).with_long_budget()
            )
            change = folder_change(result, made_from, identity) or code_change(result, packages)
            if change:
                call = label(folder) if command == "run" else f"{command} {label(folder)}"
                yield f"{label(stored)}: is stale: {change}. Run {call} on main again."


def orphans(root: Path, folders: Sequence[Path], studies: Remakers) -> Iterator[str]:
    commands = ("run", *studies)
    names = {file_stem(experiment_name(folder), c) for folder in folders for c in commands}
    for file in json_files(result_folder(root, TRACKED)):
        if file.stem not in names and not file.stem.endswith(_OF_NO_ONE_EXPERIMENT):
            yield f"{label(file)}: is orphaned: no experiment has its name. Remove or rename it."


def folded(warnings: Sequence[str]) -> list[str]:
    """What holds for many, as when an upgrade makes every result stale, is said once."""
    reasons = [line.partition(": ")[2] for line in warnings]
    reasons = [stale[0] if (stale := _STALE.search(why)) else why for why in reasons]
    common = {why: count for why, count in Counter(reasons).items() if why and count > _MOST_APART}
    return [
        *(line for line, why in zip(warnings, reasons, strict=True) if why not in common),
        *(_for_many(why, count, warnings[reasons.index(why)]) for why, count in common.items()),
    ]


def _for_many(why: str, count: int, first: str) -> str:
    if stale := _STALE.search(why):
        return f"{count} results are stale: {stale[1]}. Run them on main again."
    return f"{first} So it is for {count - 1} more."
