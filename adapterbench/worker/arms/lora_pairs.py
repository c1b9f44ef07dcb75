"""A LoRA's matrices, for an engine that takes them without PEFT. The base needs no weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from adapterbench.errors import InputError
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.arms import ArmSpec
from adapterbench.schema.generation import AdapterInfo
from adapterbench.schema.messages import Report
from adapterbench.storage.fingerprint import digest
from adapterbench.worker.arms.adapter import attach_adapter
from adapterbench.worker.arms.base import Base
from adapterbench.worker.arms.sharing import checksum

_NAME = "default"
Pairs = dict[str, tuple[Tensor, Tensor]]
Refusal = Callable[[AdapterSpec, str, str], InputError]
"""The engine's error, given the field at fault and what it cannot run."""


def lora_pairs(
    base: Base, arm: ArmSpec, refusal: Refusal, report: Report
) -> tuple[Pairs, AdapterInfo]:
    """A and B by module. PEFT gives each layer's scale, and that is folded into B."""
    from peft.tuners.lora import LoraLayer
    from peft.utils import load_peft_weights

    spec = arm.adapter
    assert spec
    with torch.device("meta"):
        adapted = attach_adapter(base, arm, report)
    model: Any = adapted.model
    saved = dict(load_peft_weights(str(spec.weights.parent), "cpu")) if spec.weights else {}
    random = torch.Generator().manual_seed(base.experiment.settings.seed)
    pairs = {}
    for name, layer in model.get_base_model().named_modules():
        if not isinstance(layer, LoraLayer):
            continue
        if layer.lora_variant:
            raise refusal(spec, "peft_type", type(layer.lora_variant[_NAME]).__name__)
        is_head = layer is model.get_output_embeddings() and not model.config.tie_word_embeddings
        if ".layers." not in name and not is_head:
            raise refusal(spec, "target_modules", f"a LoRA on {name}")
        if spec.weights:
            # PEFT saves the base's own head beside a LoRA on it.
            saved.pop(f"base_model.model.{name}.base_layer.weight", None)
            a, b = (saved.pop(f"base_model.model.{name}.lora_{side}.weight") for side in "AB")
        else:
            sides: Any = layer.lora_A, layer.lora_B
            shapes = (side[_NAME].weight.shape for side in sides)
            a, b = (torch.randn(shape, generator=random) / shape[1] ** 0.5 for shape in shapes)
            b = b * (spec.config.get("init_lora_weights") is False)
        pairs[name] = a.float(), b.float() * layer.scaling[_NAME]
    if len(pairs) > sum(".layers." in name for name in pairs):
        # And with the head, the embeddings.
        saved.pop("base_model.model.model.embed_tokens.weight", None)
    if saved:
        raise refusal(spec, "peft_type", f"an adapter that holds {next(iter(saved))}")
    summed = digest(checksum(tensor for pair in pairs.values() for tensor in pair))
    return pairs, adapted.info.model_copy(update={"checksum": summed, "dtypes": ["float16"]})
