"""A LoRA's matrices, for an engine that takes them without PEFT. The base needs no weights."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from adapterbench.engines.transformers.arms.adapter import attach_adapter
from adapterbench.engines.transformers.arms.base import Base
from adapterbench.engines.transformers.arms.sharing import checksum
from adapterbench.errors import InputError
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.arms import ArmSpec
from adapterbench.experiment.weight_files import WEIGHT_FILES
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
            a = _fresh_weight(layer.lora_A[_NAME].weight, spec, random, is_b=False)
            b = _fresh_weight(layer.lora_B[_NAME].weight, spec, random, is_b=True)
        pairs[name] = a.float(), b.float() * layer.scaling[_NAME]
    adapts_head = any(".layers." not in name for name in pairs)
    if adapts_head:
        # With a LoRA on the head, PEFT also saves the base's embeddings.
        saved.pop("base_model.model.model.embed_tokens.weight", None)
    if saved:
        raise refusal(spec, "peft_type", f"an adapter that holds {next(iter(saved))}")
    summed = digest(checksum(tensor for pair in pairs.values() for tensor in pair))
    return pairs, adapted.info.model_copy(update={"checksum": summed, "dtypes": ["float16"]})


def write_lora(base: Base, arm: ArmSpec, folder: Path, report: Report) -> AdapterInfo:
    """Writes a LoRA into a folder as PEFT saves it, and returns its description.

    Trained weights are linked as they are, once PEFT has found a place for every one of them.
    """
    from peft import get_peft_model_state_dict

    spec = arm.adapter
    assert spec
    with torch.device("meta"):
        adapted = attach_adapter(base, arm, report)
    model: Any = adapted.model
    model.active_peft_config.save_pretrained(folder)
    if spec.weights:
        (folder / spec.weights.name).symlink_to(spec.weights.absolute())
        return adapted.info
    random = torch.Generator().manual_seed(base.experiment.settings.seed)
    fresh = {}
    for key, weight in get_peft_model_state_dict(model, save_embedding_layers=False).items():
        is_b = key.endswith(("lora_B.weight", "lora_embedding_B"))
        fresh[key] = _fresh_weight(weight, spec, random, is_b)
    save_file(fresh, folder / WEIGHT_FILES[0])
    return adapted.info


def _fresh_weight(like: Any, spec: AdapterSpec, generator: torch.Generator, is_b: bool) -> Tensor:
    """Returns a matrix of an untrained LoRA, in the shape of `like`."""
    weight: Tensor = torch.randn(like.shape, generator=generator) / like.shape[1] ** 0.5
    # PEFT starts B at zero, unless its initialisation is turned off.
    if is_b and spec.config.get("init_lora_weights") is not False:
        return torch.zeros_like(weight)
    return weight


def rescaled(model: Any, scale: float) -> AbstractContextManager[None]:
    """Runs a LoRA, within the block, at this share of its trained strength."""
    from peft.helpers import rescale_adapter_scale

    within: AbstractContextManager[None] = rescale_adapter_scale(model, scale)
    return within
