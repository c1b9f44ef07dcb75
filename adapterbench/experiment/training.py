"""Turns an experiment into one that times training steps.

It also warns of inference settings that are given for training, and the other way round.
"""

from collections.abc import Sequence
from dataclasses import replace

from adapterbench.errors import show
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.engine import engine_of
from adapterbench.experiment.experiment import Experiment
from adapterbench.settings.config import BenchmarkConfig
from adapterbench.settings.layers import origin

TASKS = ("text-generation", "seq2seq", "forward")
OF_TRAINING = BenchmarkConfig.with_role("of training")
_INFERENCE_SETTINGS = (
    "max_new_tokens",
    "num_beams",
    "category_generation_params",
    "prompt_tokens",
    "batch_sizes",
    "cache_implementation",
    "torch_compile",
    "energy",
)


def as_training(given: Experiment) -> Experiment:
    settings = given.settings
    if not engine_of(given).supports("training"):
        raise given.error("engine", 'training needs "transformers".')
    if settings.task not in TASKS:
        raise given.error("task", f"training takes {show(list(TASKS))}, and no other.")
    warnings = [*given.warnings, *_idle(given, _INFERENCE_SETTINGS, "has no effect on training")]
    adapter = _trainable(given.adapter) if given.adapter else None
    if adapter is not given.adapter:
        warnings.append("PEFT saves no prompt encoder, so training starts from fresh weights.")
    changed = given.changed(energy="off", torch_compile=False, batch_sizes=None, prompt_tokens=None)
    return replace(changed, trains=True, adapter=adapter, warnings=warnings)


def idle_in_inference(experiment: Experiment) -> list[str]:
    """Returns a warning for each training setting on the command line, if nothing is trained."""
    if experiment.trains:
        return []
    return _idle(experiment, OF_TRAINING, "has an effect only on training")


def _trainable(adapter: AdapterSpec) -> AdapterSpec:
    """Returns the adapter, without its weights if it learns virtual tokens.

    PEFT saves no prompt encoder, so training cannot go on from those weights.
    """
    has_prompt_encoder = adapter.weights and adapter.config.get("num_virtual_tokens")
    return replace(adapter, weights=None) if has_prompt_encoder else adapter


def _idle(experiment: Experiment, keys: Sequence[str], problem: str) -> list[str]:
    """Returns a warning for each of `keys` that the command line changed.

    A folder may hold settings for both training and inference, but a setting on the command line is
    meant for this command.
    """
    given = (
        key
        for key in keys
        if experiment.chose(key) and origin(experiment.layers, key).folder is None
    )
    return [str(experiment.error(key, f"{problem}.")) for key in given]
