"""Finds experiments that measure the same thing, however their files spell it."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from adapterbench.experiment import Experiment
from adapterbench.experiment.attachments import MEDIA
from adapterbench.experiment.jsonfile import label
from adapterbench.schema.messages import ValidationResult
from adapterbench.storage.fingerprint import identity_of


def look_alikes(experiments: dict[Path, Experiment], wanted: Sequence[Path]) -> list[list[Path]]:
    """Returns groups of folders that differ at most in the fields of one method's config.

    Only groups that include a folder in `wanted` are returned.
    """
    groups: dict[str, list[Path]] = {}
    for folder, each in experiments.items():
        settings = each.settings.to_dict() | {"model_id": each.model, "adapter_id": None}
        if each.prompts:
            settings |= {"prompts_file": None}
        adapter = None
        if each.adapter:
            adapter = [each.adapter.config["peft_type"], each.adapter.revision]
        files = [file.digest for group in each.attachments.values() for file in group]
        parts = [str(each.root), settings | dict.fromkeys(MEDIA), each.prompts, files, adapter]
        key = json.dumps(parts, sort_keys=True)
        groups.setdefault(key, []).append(folder)
    return [group for group in groups.values() if len(group) > 1 and set(group) & set(wanted)]


def duplicates(
    group: dict[Path, tuple[Experiment, ValidationResult]], wanted: Sequence[Path]
) -> Iterator[str]:
    """Yields an error for each folder in `wanted` that measures the same as another in `group`."""
    originals: dict[str, Path] = {}
    # Folders that were not asked about come first, so that they count as the originals.
    for folder in sorted(group, key=lambda folder: folder in wanted):
        experiment, validation = group[folder]
        spec = experiment.adapter
        config = dict(validation.config or (spec.config if spec else {}))
        if isinstance(targets := config.get("target_modules"), list):
            config["target_modules"] = sorted(set(targets))
        weights = _weights_identity(experiment)
        key = json.dumps([config | {"task_type": None}, weights], sort_keys=True)
        first = originals.setdefault(key, folder)
        if first != folder and folder in wanted:
            yield (
                f"{label(folder)}: measures the same as {label(first)}. Change its adapter or "
                "settings, or remove it."
            )


def _weights_identity(experiment: Experiment) -> object:
    """Returns what tells the adapter's weights apart, or None if it has none."""
    spec = experiment.adapter
    if not spec:
        return None
    if spec.revision and spec.source:
        # A check does not fetch weights from the hub, so their source stands for them.
        return spec.source
    return identity_of(experiment)["weights"] if spec.weights else None
