"""Transforms that put an adapter on its base in another precision, merged or not."""

import copy
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel

from adapterbench.engines.transformers.arms.adapter import Adapted, attach_adapter
from adapterbench.engines.transformers.arms.base import Base
from adapterbench.engines.transformers.arms.merging import merged, require_mergeable
from adapterbench.engines.transformers.arms.quantizer import quantization_config
from adapterbench.engines.transformers.arms.refusals import Unavailable
from adapterbench.engines.transformers.arms.sharing import shared_copy

AnyBase = TypeVar("AnyBase", bound=Base)
_UNQUANTIZED = {"use_4bit": False, "use_8bit": False}


def merged_unquantized(adapted: Adapted, base: Base) -> nn.Module:
    """Merges into the base's original weights, which are loaded anew if it is quantized."""
    require_mergeable(adapted)
    return _merged_into(adapted, base, unquantized(base))


def merged_then_quantized(adapted: Adapted, base: Base, bits: int) -> nn.Module:
    merged_base = base.replaced_by(merged_unquantized(adapted, base))
    return _quantized(merged_base, bits).model


def on_4bit(adapted: Adapted, base: Base) -> nn.Module:
    return shared_copy(_attached_to(adapted, base, _in_4_bits(base)).model)


def merged_into_4bit(adapted: Adapted, base: Base) -> nn.Module:
    require_mergeable(adapted)
    return _merged_into(adapted, base, _in_4_bits(base))


def merged_dequantized(adapted: Adapted, base: Base) -> nn.Module:
    """Merges into the quantized base's own weights, once those are unpacked again."""
    require_mergeable(adapted)
    if not _is_quantized(base.model):
        raise Unavailable("its base is not quantized. If it was in training, set use_4bit")
    return _merged_into(adapted, base, dequantized(base))


def dequantized(base: AnyBase) -> AnyBase:
    """Returns a quantized base with its weights unpacked, in the dtype of its other weights."""
    packed: Any = shared_copy(base.model)
    dtype = packed.get_input_embeddings().weight.dtype
    # A published base unpacks to the dtype that it was quantized from, whatever it was loaded in.
    return base.replaced_by(in_dtype(packed.dequantize(), dtype), **_UNQUANTIZED)


def in_dtype(model: Any, dtype: torch.dtype) -> Any:
    """Returns a copy with its parameters cast. Buffers stay, as they do when a model is loaded."""
    cast = shared_copy(model)
    for parameter in cast.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)
    cast.config = copy.deepcopy(model.config)
    cast.config.dtype = dtype
    return cast


def bitsandbytes_bits(model: nn.Module) -> int | None:
    """Returns the bits of the model's weights if bitsandbytes has packed them, and else None."""
    return next((n for n in (4, 8) if getattr(model, f"is_loaded_in_{n}bit", False)), None)


def _merged_into(adapted: Adapted, old: Base, new: Base) -> nn.Module:
    """Moves the adapter from the base `old` to the base `new`, and merges it there."""
    return merged(_attached_to(adapted, old, new), new)


def _attached_to(adapted: Adapted, old: Base, new: Base) -> Adapted:
    """Returns the adapter, which is on the base `old`, attached to the base `new`."""
    if new is old:
        return adapted
    if adapted.arm.adapter and adapted.arm.adapter.in_memory is not None:
        raise Unavailable("it needs the adapter's files. Save it, and run its folder")
    return attach_adapter(new, adapted.arm, report=lambda event: None)


def _is_quantized(model: nn.Module) -> bool:
    return bool(getattr(model, "is_quantized", False))


def unquantized(base: Base) -> Base:
    if not _is_quantized(base.model):
        return base
    if not base.experiment.settings.quantized or base.experiment.checkpoint:
        raise Unavailable("only a quantized base is at hand. Name the original, and set use_4bit")
    return base.replaced_by(base.load_model(quantized=False), **_UNQUANTIZED)


def _in_4_bits(base: Base) -> Base:
    if getattr(base.model, "is_loaded_in_4bit", False):
        return base
    return _quantized(unquantized(base), bits=4)


def _quantized(base: Base, bits: int) -> Base:
    """Returns the base in this many bits.

    transformers quantizes only what it loads, so it loads these weights again.
    """
    model: Any = base.model
    if not isinstance(model, PreTrainedModel):
        raise Unavailable("only a model of transformers can be quantized")
    wanted = {"use_4bit": bits == 4, "use_8bit": bits == 8}
    # PEFT trains a classifier's head whole, which it cannot do with packed weights.
    head = [name for name, part in model.named_children() if part is not model.base_model]
    left_out = None
    if head and model.base_model is not model and not model.can_generate():
        # The same holds for a pooler that the adapter brings.
        left_out = [*head, ".*pooler"]
    packed: Any = type(model).from_pretrained(
        None,
        config=copy.deepcopy(model.config),
        state_dict=model.state_dict(),
        dtype=model.dtype,
        device_map=base.device.first(),
        use_kernels=False,
        quantization_config=quantization_config(
            base.experiment.settings.model_copy(update=wanted), model.dtype, left_out
        ),
    )
    packed.name_or_path = model.name_or_path
    if model.can_generate():
        packed.generation_config = copy.deepcopy(model.generation_config)
    return base.replaced_by(packed, **wanted)
