"""A LoRA's matrices, for an engine that takes them without PEFT. The base needs no weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from adapterbench.engines.transformers.arms.adapter import attach_adapter
from adapterbench.engines.transformers.arms.base import Base
from adapterbench.engines.transformers.arms.sharing import checksum
from adapterbench.errors import InputError
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.arms import ArmSpec
from adapterbench.files import digest
from adapterbench.schema.events import Report
from adapterbench.schema.generation import AdapterInfo

_NAME = "default"  # PEFT's name for a model's only adapter.
Pairs = dict[str, tuple[Tensor, Tensor]]
"""The matrices A and B, by the name of their module."""
Refusal = Callable[[AdapterSpec, str, str], InputError]
"""Returns the engine's error, given the field at fault and what the engine cannot run."""


def lora_pairs(
    base: Base, arm: ArmSpec, refusal: Refusal, report: Report
) -> tuple[Pairs, AdapterInfo]:
    """Returns the matrices A and B by module, and the adapter's description.

    PEFT gives each layer's scale, and that is folded into B.
    """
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
            a = saved.pop(f"base_model.model.{name}.lora_A.weight")
            b = saved.pop(f"base_model.model.{name}.lora_B.weight")
        else:
            a = _random_weight(layer.lora_A[_NAME], random)
            b = _random_weight(layer.lora_B[_NAME], random)
            # PEFT starts B at zero, unless its initialisation is turned off.
            if spec.config.get("init_lora_weights") is not False:
                b = b * 0
        pairs[name] = a.float(), b.float() * layer.scaling[_NAME]
    adapts_head = any(".layers." not in name for name in pairs)
    if adapts_head:
        # With a LoRA on the head, PEFT also saves the base's embeddings.
        saved.pop("base_model.model.model.embed_tokens.weight", None)
    if saved:
        raise refusal(spec, "peft_type", f"an adapter that holds {next(iter(saved))}")
    summed = digest(checksum(tensor for pair in pairs.values() for tensor in pair))
    return pairs, adapted.info.model_copy(update={"checksum": summed, "dtypes": ["float16"]})


def _random_weight(linear: Any, generator: torch.Generator) -> Tensor:
    """Returns a random matrix in the shape of the layer's weight, scaled by its inputs."""
    shape = linear.weight.shape
    weight: Tensor = torch.randn(shape, generator=generator) / shape[1] ** 0.5
    return weight
