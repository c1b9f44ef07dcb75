"""Tracked results that are missing, stale or orphaned. A contributor's folder has none yet."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from adapterbench.comparison.result_sets import json_files
from adapterbench.errors import InputError, show
from adapterbench.experiment import Experiment
from adapterbench.experiment.jsonfile import label
from adapterbench.experiment.suite import experiment_name
from adapterbench.schema.result import BenchmarkResult
from adapterbench.storage.fingerprint import describes, settings_beside, weights_digest
from adapterbench.storage.reading import load
from adapterbench.storage.routing import TRACKED, file_stem

Remakers = Mapping[str, Callable[[Experiment], Experiment]]
"""By command: what makes a study's experiment of an ordinary one."""


def result_warnings(folder: Path, experiment: Experiment, studies: Remakers) -> Iterator[str]:
    file = experiment.root / TRACKED / f"{experiment.name}.json"
    if not file.exists():
        yield f"{label(folder)}: has no result in {TRACKED}/ yet. A run on main makes one."
    for command in ("run", *(studies if experiment.adapter else ())):
        stored = file.with_name(f"{file_stem(experiment.name, command)}.json")
        try:
            result = load(label(stored)) if stored.exists() else None
        except InputError as error:
            yield str(error)
            continue
        if result and result.run_info.command == command:
            made_from = experiment if command == "run" else studies[command](experiment)
            if change := _change(result, made_from):
                call = label(folder) if command == "run" else f"{command} {label(folder)}"
                yield f"{label(stored)}: is stale: {change}. Run {call} on main again."


def orphans(root: Path, folders: Sequence[Path], studies: Remakers) -> Iterator[str]:
    commands = ("run", *studies)
    names = {file_stem(experiment_name(folder), c) for folder in folders for c in commands}
    for file in json_files(root / TRACKED):
        # A comparison belongs to no one experiment.
        if file.stem not in names and not file.stem.endswith(".compare"):
            yield f"{label(file)}: is orphaned: no experiment has its name. Remove or rename it."


def _change(result: BenchmarkResult, experiment: Experiment) -> str | None:
    """Other hardware or packages make no result stale: it says what it was measured with."""
    recorded = result.run_info.benchmark_config or {}
    changes = [
        f"{key} was {show(recorded.get(key), 40)} and is {show(value, 40)}"
        for key, value in settings_beside(result, experiment).items()
        if recorded.get(key) != value
    ]
    if changes:
        return ", ".join(changes[:3])
    spec = experiment.adapter
    if spec and spec.revision != result.meta_info.adapter_revision:
        return "the adapter on the hub has changed"
    at_hand = experiment.prompts and not (spec and spec.weights and not spec.weights_at_hand)
    if at_hand and not describes(result, experiment, weights_digest(experiment)):
        return "the adapter, the prompts or the model's files have changed"
    return None
