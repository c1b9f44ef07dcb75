"""Candidates share one lockstep only if they have one base and do the same work."""

from collections.abc import Iterator
from typing import Any

from adapterbench.comparison.comparability import NOT_THE_WORK
from adapterbench.errors import InputError, show
from adapterbench.experiment import Experiment
from adapterbench.experiment.attachments import MEDIA
from adapterbench.experiment.settings import BenchmarkConfig
from adapterbench.experiment.training import OF_TRAINING
from adapterbench.storage.fingerprint import base_digest

# These are compared by the files that they name, since two folders may each hold a copy.
_NAME_FILES = ("model_id", "gguf_model", "prompts_file", "dataset", *MEDIA)


def require_equal_work(first: Experiment, other: Experiment) -> None:
    """Raises `InputError` for the first setting by which two candidates do different work."""
    for key in _differing(first, other):
        problem = "have different bases" if key in ("model_id", "revision") else "do different work"
        values = [show(_value(side, key), 120) for side in (first, other)]
        if values[0] == values[1]:
            how = f"{key} names files that differ"
        else:
            how = f"{key} is {values[0]} for the one and {values[1]} for the other"
        raise InputError(
            f"{first.name} and {other.name} {problem}: {how}. Compare them apart, or give all "
            f"one value with --set {key}=..."
        )


def unused_settings(first: Experiment, other: Experiment) -> Iterator[str]:
    """Yields a warning for each setting for measuring in which `other` differs from `first`.

    One lockstep is measured in one way, which is the first candidate's.
    """
    for key in BenchmarkConfig.with_role("measuring"):
        if key == "arms":
            continue
        value = _value(first, key)
        if value != _value(other, key):
            yield (
                f"{key}: {show(_value(other, key))} of {other.name} is not used. All are measured "
                f"with the {show(value)} of {first.name}."
            )


def _differing(first: Experiment, other: Experiment) -> Iterator[str]:
    """Yields the settings that give the two a different base or different work."""
    if (base_digest(first) or first.model) != (base_digest(other) or other.model):
        yield "model_id"
    ignored = [*NOT_THE_WORK, *_NAME_FILES]
    if not first.trains:
        ignored += OF_TRAINING
    for key in BenchmarkConfig.model_fields:
        if key not in ignored and _value(first, key) != _value(other, key):
            yield key
    if _inputs(first) != _inputs(other):
        causes = ("dataset", "prompts_file", "seed", "answer_samples")
        in_use = "dataset" if first.settings.dataset else "prompts_file"
        yield next((key for key in causes if _value(first, key) != _value(other, key)), in_use)
    yield from (key for key in MEDIA if first.attachments.get(key) != other.attachments.get(key))


def _inputs(experiment: Experiment) -> object:
    dataset = experiment.settings.dataset
    length_limits = dataset.length_limits if dataset else None
    return experiment.prompts, list(experiment.examples), length_limits


def _value(experiment: Experiment, key: str) -> Any:
    value = experiment.settings.to_dict()[key]
    if key == "revision" and not value:
        return "main"
    return value
