"""Reads a trained adapter's tensors, and loads them into a PEFT model."""

from typing import Any

from peft.utils import load_peft_weights
from torch import Tensor

from adapterbench.errors import InputError, first_line
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.jsonfile import label


def read_weights(spec: AdapterSpec) -> dict[str, Tensor]:
    assert spec.weights
    try:
        # PEFT unpickles a .bin with weights_only, so it cannot run code.
        weights = dict(load_peft_weights(str(spec.weights.parent), device="cpu"))
        if not all(isinstance(tensor, Tensor) for tensor in weights.values()):
            raise TypeError
    except Exception as error:
        raise InputError(
            f"{label(spec.weights)}: not a file of plain tensors ({type(error).__name__}). Save "
            "the adapter again, or fetch it with `git lfs pull` if this is a pointer."
        ) from error
    if not any(tensor.numel() for tensor in weights.values()):
        raise InputError(
            f"{label(spec.weights)}: holds no tensors. Save the adapter again, or remove the file."
        )
    return weights


def load_weights(model: Any, spec: AdapterSpec, autocast: bool) -> None:
    assert spec.weights
    file = label(spec.weights)
    # PEFT would take a file with no tensors, and has its own words for a damaged one.
    read_weights(spec)
    try:
        outcome = model.load_adapter(
            str(spec.weights.parent),
            "default",
            is_trainable=True,
            torch_device="cpu",
            autocast_adapter_dtype=autocast,
        )
    except (RuntimeError, KeyError, ValueError) as error:
        raise InputError(
            f"{file}: does not fit this base and config: {first_line(error)} Set model_id to the "
            "model that it was trained on."
        ) from error
    # With a resized vocabulary, PEFT saves a second copy of these under a name that it never reads.
    unexpected = [key for key in outcome.unexpected_keys if ".modules_to_save." not in key]
    for keys, problem in (
        (unexpected, "of its tensors load into nothing"),
        (outcome.missing_keys, "of the adapter's tensors are missing"),
    ):
        if keys:
            raise InputError(
                f"{file}: {len(keys)} {problem}, such as {keys[0]}. Use the config and the base "
                "that it was saved with."
            )
