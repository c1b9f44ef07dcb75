"""Reads a trained adapter's tensors, and loads them into a PEFT model."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from adapterbench.engines.transformers.tensors import unwrapped
from adapterbench.errors import InputError, first_line, is_out_of_memory, show
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.weight_files import tensor_names
from adapterbench.files import label

Shapes = dict[str, tuple[int, ...]]

# Keys that PEFT may list as unexpected, though nothing is wrong. With a resized vocabulary, it
# saves a second copy under `modules_to_save` that it never reads. Before 0.22 it loads a prompt's
# tensors, and then lists them all the same.
_HARMLESS = re.compile(r"\.modules_to_save\.|^(prompt_embeddings|prefix_task_(cols|rows))$")
# What the wrappers of torch.compile and of parallel training add to a key.
_WRAPPER_PREFIX = re.compile(r"^module\.|\b_(orig_mod|(fsdp|checkpoint)_wrapped_module)\.")


class SavedShapes:
    """The shapes of trained tensors. Each file is read once, however often it is asked about."""

    def __init__(self) -> None:
        self._by_file: dict[Path, Shapes] = {}

    def of(self, spec: AdapterSpec) -> Shapes:
        """Returns the shapes by key, none for a fresh adapter. Raises `InputError` if damaged."""
        if not (spec.weights and spec.weights_at_hand):
            return {}
        if spec.weights not in self._by_file:
            self._by_file[spec.weights] = _read_shapes(spec.weights)
        return self._by_file[spec.weights]

    def of_sound(self, specs: Iterable[AdapterSpec]) -> Iterator[Shapes]:
        """Yields each adapter's shapes. A damaged file is skipped until its arm is built."""
        for spec in specs:
            with suppress(InputError):
                yield self.of(spec)


def _read_shapes(file: Path) -> Shapes:
    try:
        if file.suffix == ".safetensors":
            weights = load_file(file)
        else:
            # With weights_only, unpickling cannot run code.
            weights = torch.load(file, "cpu", weights_only=True)
        shapes = {key: tuple(tensor.shape) for key, tensor in weights.items()}
    except Exception as error:
        raise InputError(
            f"{label(file)}: not a file of plain tensors ({type(error).__name__}). Save the "
            "adapter again, or fetch it with `git lfs pull` if this is a pointer."
        ) from error
    empty = [key for key, shape in shapes.items() if shape == (0,)]
    if empty:
        raise InputError(
            f"{label(file)}: {len(empty)} of its tensors are empty, as DeepSpeed's ZeRO-3 saves "
            "those that it has not gathered. Train with stage3_gather_16bit_weights_on_model_save, "
            "or recover them with the checkpoint's zero_to_fp32.py."
        )
    for key in shapes:
        if prefix := _WRAPPER_PREFIX.search(key):
            raise InputError(
                f"{label(file)}: its keys hold {show(prefix[0])}, since the model was saved inside "
                "the wrapper of torch.compile or of parallel training. Remove that from the keys, "
                "or save the unwrapped model."
            )
    if all(math.prod(shape) == 0 for shape in shapes.values()):
        raise InputError(
            f"{label(file)}: holds no tensors. Save the adapter again, or remove the file."
        )
    return shapes


def load_weights(model: Any, spec: AdapterSpec, autocast: bool) -> None:
    """Loads the trained weights, and raises `InputError` if any is left over or missing."""
    assert spec.weights
    file = label(spec.weights)
    file_keys = tensor_names(spec.weights)
    try:
        outcome = model.load_adapter(
            str(spec.weights.parent),
            "default",
            is_trainable=True,
            torch_device="cpu",
            autocast_adapter_dtype=autocast,
            key_mapping=_renamings(model, file_keys),
        )
    except (RuntimeError, KeyError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"{file}: does not fit this base and config: {first_line(error)} Set model_id to the "
            "model that it was trained on."
        ) from error
    unexpected = [key for key in outcome.unexpected_keys if not _HARMLESS.search(key)]
    # PEFT before 0.22 lists a shared tensor as missing under each of its other names.
    tensors = dict(model.named_parameters(remove_duplicate=False))
    listed = outcome.missing_keys
    loaded = {id(tensors[name]) for name in tensors.keys() - set(listed)}
    missing = [key for key in listed if id(tensors.get(key)) not in loaded]
    for keys, problem in (
        (unexpected, "of its tensors load into nothing"),
        (missing, "of the adapter's tensors are missing"),
    ):
        if keys:
            raise InputError(
                f"{file}: {len(keys)} {problem}, such as {keys[0]}. Use the config and the base "
                "that it was saved with."
            )


def _renamings(model: Any, keys: list[str]) -> dict[str, str] | None:
    """Returns patterns to rename keys saved under transformers 4, or around a head that is gone."""
    base = unwrapped(model)
    if model.active_peft_config.is_prompt_learning:
        return None
    # PEFT refuses to rename any other key.
    if not all(key.startswith("base_model.") for key in keys):
        return None
    renamings = dict(getattr(base, "_checkpoint_conversion_mapping", None) or {})
    prefix = getattr(base, "base_model_prefix", None)
    if prefix and not hasattr(base, prefix):
        renamings[rf"^{prefix}\."] = ""
    return renamings
