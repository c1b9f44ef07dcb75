"""Experiments that measure the same, however their files spell it."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from adapterbench.experiment import Experiment
from adapterbench.experiment.attachments import MEDIA
from adapterbench.experiment.jsonfile import label
from adapterbench.schema.messages import ValidationResult
from adapterbench.storage.fingerprint import identity_of


def look_alikes(experiments: dict[Path, Experiment], wanted: Sequence[Path]) -> list[list[Path]]:
    """Groups that differ at most in the fields of one method's config."""
    groups: dict[str, list[Path]] = {}
    for folder, each in experiments.items():
        settings = each.settings.to_dict() | {"model_id": each.model, "adapter_id": None}
        if each.prompts:
            settings |= {"prompts_file": None}
        adapter = each.adapter and [each.adapter.config["peft_type"], each.adapter.revision]
        files = [file.digest for group in each.attachments.values() for file in group]
        parts = [str(each.root), settings | dict.fromkeys(MEDIA), each.prompts, files, adapter]
        key = json.dumps(parts, sort_keys=True)
        groups.setdefault(key, []).append(folder)
    return [group for group in groups.values() if len(group) > 1 and set(group) & set(wanted)]


def duplicates(
    group: dict[Path, tuple[Experiment, ValidationResult]], wanted: Sequence[Path]
) -> Iterator[str]:
    firsts: dict[str, Path] = {}
    # The one that was not asked about is the original.
    for folder in sorted(group, key=lambda folder: folder in wanted):
        experiment, validation = group[folder]
        spec = experiment.adapter
        config = dict(validation.config or (spec.config if spec else {}))
        if isinstance(targets := config.get("target_modules"), list):
            config["target_modules"] = sorted(set(targets))
        unfetched = spec and spec.revision and spec.source
        weights = unfetched or (spec and spec.weights and identity_of(experiment)["weights"])
        key = json.dumps([config | {"task_type": None}, weights], sort_keys=True)
        if (first := firsts.setdefault(key, folder)) != folder and folder in wanted:
            yield (
                f"{label(folder)}: measures the same as {label(first)}. Change its adapter or "
                "settings, or remove it."
            )
