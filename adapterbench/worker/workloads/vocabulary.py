"""Gives a base the vocabulary that an adapter was trained with."""

from typing import Any

import torch

from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.worker.arms.weights import read_weights


def fit_vocabulary(model: Any, spec: AdapterSpec | None, seed: int) -> str | None:
    """Resizes the embeddings in place, and says so if it did."""
    if not (spec and spec.weights_at_hand):
        return None
    own, width = model.get_input_embeddings().weight.shape
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    names = [name for name, module in model.named_modules() if any(module is e for e in ends)]
    saved = own
    for key, tensor in read_weights(spec).items():
        part = next((key.partition(f".{name}.")[2] for name in names if f".{name}." in key), "")
        if tensor.ndim != 2:
            continue
        if part == "lora_B.weight" or (part in _WHOLE and tensor.shape[1] == width):
            saved = tensor.shape[0]
        elif part == "lora_embedding_A":
            saved = tensor.shape[1]
    if saved == own:
        return None
    torch.manual_seed(seed)
    model.resize_token_embeddings(saved, mean_resizing=model.device.type != "meta")
    return (
        f"The adapter was trained with a vocabulary of {saved:,} tokens, so every arm's was "
        f"resized to that from {own:,}."
    )


_WHOLE = (
    "weight",
    "base_layer.weight",
    "original_module.weight",
    "modules_to_save.weight",
    "token_adapter.base_layer.weight",
)
