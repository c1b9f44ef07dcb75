"""Gives a base the vocabulary that an adapter was trained with."""

from collections.abc import Iterable
from typing import Any

import torch

from adapterbench.engines.transformers.arms.weights import Shapes

# An adapter's file may hold a whole embedding matrix or head, bare or inside one of these.
_HOLDERS = ("base_layer", "original_module", "modules_to_save", "token_adapter.base_layer")
_FULL_WEIGHT_KEYS = ("weight", *(f"{holder}.weight" for holder in _HOLDERS))


def fit_vocabulary(model: Any, adapters: Iterable[Shapes], seed: int) -> str | None:
    """Resizes the embeddings in place if all the adapters need one size, and says so if it did."""
    before = len(model.get_input_embeddings().weight)
    sizes = {_trained_size(model, shapes) for shapes in adapters}
    if len(sizes) != 1:
        return None
    size = sizes.pop()
    if size == before:
        return None
    torch.manual_seed(seed)
    model.resize_token_embeddings(size, mean_resizing=model.device.type != "meta")
    return (
        f"The adapter was trained with a vocabulary of {size:,} tokens, so its base was resized "
        f"to that from {before:,}."
    )


def _trained_size(model: Any, shapes: Shapes) -> int:
    """Returns the vocabulary size that an adapter's saved shapes imply, or else the model's own."""
    size, width = model.get_input_embeddings().weight.shape
    embeddings = (model.get_input_embeddings(), model.get_output_embeddings())
    names = [name for name, module in model.named_modules() if any(module is e for e in embeddings)]
    for key, shape in shapes.items():
        part = next((key.partition(f".{name}.")[2] for name in names if f".{name}." in key), "")
        if len(shape) != 2:
            continue
        if part == "lora_B.weight" or (part in _FULL_WEIGHT_KEYS and shape[1] == width):
            size = shape[0]
        elif part == "lora_embedding_A":
            size = shape[1]
    return int(size)
