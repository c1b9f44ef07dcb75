"""Finds what is wrong with experiments, without downloading weights or timing anything."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from adapterbench.commands.check.freshness import Remakers, folded, orphans, result_warnings
from adapterbench.data.attachments import MEDIA
from adapterbench.errors import noting
from adapterbench.experiment import suite
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.loading import inspect_folder
from adapterbench.experiment.paths import is_method_comparison
from adapterbench.files import label
from adapterbench.runner.selection import changed_folders
from adapterbench.runner.supervisor import supervise
from adapterbench.schema.events import Progress, Report, ValidationResult
from adapterbench.storage.fingerprint import identity_of
from adapterbench.storage.provenance import describe_packages

_TIMEOUT_PER_EXPERIMENT_S = 120


@dataclass
class CheckReport:
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    not_built: list[str] = field(default_factory=list)
    """Experiments whose methods need real weights, so that only fields and targets were checked."""


@dataclass(frozen=True)
class Checker:
    trust_remote_code: bool = False
    verbose: bool = False
    progress: Report = lambda event: None

    def check(self, paths: Sequence[str], changed: str | None, studies: Remakers) -> CheckReport:
        """Checks the experiments at or below `paths`. The git ref `changed` narrows them down."""
        found = CheckReport()
        folders: list[Path] = []
        for path in map(suite.absolute, paths):
            with noting(found.errors):
                folders += [folder for folder in suite.at_or_below(path) if folder not in folders]
                found.warnings += _misnamed_configs(path, folders)
                if path.name == suite.EXPERIMENTS or (path / suite.EXPERIMENTS).is_dir():
                    root = path.parent if path.name == suite.EXPERIMENTS else path
                    found.warnings += orphans(root, folders, studies)
        if changed is not None:
            folders = changed_folders(folders, changed)
        found.checked = [label(folder) for folder in folders]
        found.errors += map(str, suite.name_clashes(folders))

        # The siblings are read too, since a folder may duplicate one that was not asked about.
        everything = {
            folder: inspect_folder(folder, (), self.trust_remote_code, fetch=False)
            for folder in suite.with_siblings(folders)
        }
        sound = {
            folder: experiment
            for folder, (experiment, problems) in everything.items()
            if experiment and not problems
        }
        packages = describe_packages()
        # In PEFT's method_comparison, folders may differ only in training, and are no duplicates.
        must_differ = {
            folder: experiment
            for folder, experiment in sound.items()
            if not is_method_comparison(experiment.root)
        }
        alike = look_alikes(must_differ, folders)
        to_validate = dict.fromkeys([*folders, *(folder for group in alike for folder in group)])
        loaded: dict[Path, Experiment] = {}
        for folder in to_validate:
            experiment, _ = everything[folder]
            if experiment:
                loaded[folder] = experiment
        validations = dict(zip(loaded, self.validate(list(loaded.values())), strict=True))
        for folder in folders:
            experiment, problems = everything[folder]
            validation = validations.get(folder, ValidationResult())
            found.errors += problems
            found.errors += [_with_location(folder, error) for error in validation.errors]
            if experiment:
                found.warnings += [_with_location(folder, note) for note in experiment.warnings]
            found.warnings += [_with_location(folder, note) for note in validation.warnings]
            if folder in sound and not validation.errors:
                found.warnings += result_warnings(folder, sound[folder], studies, packages)
                if sound[folder].adapter and not validation.built:
                    found.not_built.append(label(folder))
        for group in alike:
            found.errors += duplicates({f: (sound[f], validations[f]) for f in group}, folders)
        found.errors = list(dict.fromkeys(found.errors))
        found.warnings = folded(list(dict.fromkeys(found.warnings)))
        return found

    def validate(self, experiments: Sequence[Experiment]) -> list[ValidationResult]:
        """Gives each experiment a dry run, and returns the results in the same order.

        One worker checks them all. If an experiment ends that worker, a new one takes up the rest.
        """
        validations: list[ValidationResult] = []

        def announce_the_next() -> None:
            place = len(validations)
            done = (place + 1, len(experiments)) if len(experiments) > 1 else None
            self.progress(Progress("checking", about=experiments[place].name, done=done))

        def receive(validation: ValidationResult) -> None:
            validations.append(validation)
            if len(validations) < len(experiments):
                announce_the_next()

        while rest := experiments[len(validations) :]:
            announce_the_next()
            job = "adapterbench.engines.transformers.dry_run:validate_all"
            timeout = _TIMEOUT_PER_EXPERIMENT_S * (len(rest) + 1)
            if failure := supervise(job, rest, receive, self.verbose, timeout):
                validations.append(
                    ValidationResult([f"could not be checked: {failure.cause}"], base_loaded=True)
                )
        return validations[: len(experiments)]


def _with_location(folder: Path, message: str) -> str:
    """Puts the folder before a message, unless the message already starts with a file."""
    source = message.partition(": ")[0]
    return message if os.path.isfile(source) else f"{label(folder)}: {message}"


def _misnamed_configs(top: Path, experiments: Sequence[Path]) -> Iterator[str]:
    """Yields a warning for each file that is named like an adapter config but in no experiment.

    A slightly wrong name makes no experiment, so a suite would silently pass over the folder.
    """
    if not top.is_dir():
        return
    known = set(experiments)
    for file in sorted(top.rglob("*[Aa]dapter*[Cc]onfig*")):
        hidden = any(part.startswith(".") for part in file.relative_to(top).parts)
        if file.suffix in (".json", ".txt") and not hidden and known.isdisjoint(file.parents):
            yield f"{label(file)}: is in no experiment. Rename it to {suite.ADAPTER_FILE}."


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
