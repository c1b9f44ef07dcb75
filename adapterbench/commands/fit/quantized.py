"""Works out a quantized base's memory from its shapes, since a quantizer's kernels need values."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.quantizers_utils import should_convert_module

from adapterbench.engines.transformers.passes.training import Parts
from adapterbench.engines.transformers.tensors import address
from adapterbench.settings.config import BenchmarkConfig

Scheme = Mapping[str, Any]
"""A `quantization_config`. An empty one leaves the base as it is."""

METHODS = ("bitsandbytes", "gptq", "awq", "fp8", "mxfp4")
"""The values of `quant_method` whose sizes are known here."""

# In 4 bits, bitsandbytes has a scale for each block of weights. Double quantization packs those
# scales too, in blocks of their own.
_BLOCK = 64
_BLOCK_OF_SCALES = 256
_MXFP4_BLOCK = 32
FLOAT32_BYTES = 4


def scheme_of(settings: BenchmarkConfig, published: Scheme) -> Scheme:
    """Returns the quantization that the settings ask for, or else the published one."""
    if not settings.quantized:
        return published
    return {
        "quant_method": "bitsandbytes",
        "load_in_8bit": settings.use_8bit,
        "bnb_4bit_use_double_quant": settings.bnb_4bit_use_double_quant,
    }


def quantized(parts: Parts, base: Any, scheme: Scheme, trains: bool) -> Parts:
    """Returns the parts of a peak as they would be with the base quantized by `scheme`."""
    if not (weights := _packed_weights(base, scheme, trains)):
        return parts
    saved = sum(weight.nbytes - _packed_bytes(weight, scheme) for weight in weights)
    return parts | {
        "weights": parts["weights"] - round(saved),
        # A layer is unpacked for each call.
        "activations": parts["activations"] + max(weight.nbytes for weight in weights),
    }


def prepare_as_for_kbit_training(model: nn.Module, base: Any) -> None:
    """Imitates PEFT's `prepare_model_for_kbit_training` on a model that is not quantized.

    That recipe puts every weight that is not packed in float32. A packed layer casts its input to
    its own dtype, and its output back.
    """
    scheme = {"quant_method": "bitsandbytes"}
    packed = {address(weight) for weight in _packed_weights(base, scheme, trains=True)}
    for layer in model.modules():
        if isinstance(layer, nn.Linear | Conv1D) and address(layer.weight) in packed:
            layer.register_forward_pre_hook(lambda own, given: given[0].to(own.weight.dtype))
            layer.register_forward_hook(lambda own, given, output: output.float())
        else:
            for weight in layer.parameters(recurse=False):
                weight.data = weight.data.float()


def caveat(base: Any, scheme: Scheme) -> str | None:
    """Returns a warning if the scheme leaves a mixture's experts unpacked, or else None."""
    size = sum(weight.nbytes for weight in _experts(base, scheme={})) / 2**30
    if size and scheme.get("quant_method") == "bitsandbytes":
        return f"bitsandbytes leaves the experts unquantized, and they take {size:.1f} GiB."
    if scheme.get("quant_method") == "mxfp4":
        return f"MXFP4 has no backward pass, so training unpacks the experts, to {size:.1f} GiB."
    return None


def _packed_weights(base: Any, scheme: Scheme, trains: bool) -> list[Tensor]:
    """Returns the weights of the base that the scheme quantizes."""
    if not (method := scheme.get("quant_method")):
        return []
    if method == "mxfp4":
        return [] if trains else _experts(base, scheme)
    named = base.named_modules()
    layers = {name: layer for name, layer in named if isinstance(layer, nn.Linear | Conv1D)}
    head = base.get_output_embeddings() or list(layers.values())[-1]
    weights: list[Tensor] = [
        layer.weight
        for name, layer in layers.items()
        if layer is not head and not _is_left_out(name, scheme)
    ]
    if method == "bitsandbytes":
        return weights
    return [*weights, *_experts(base, scheme)]


def _is_left_out(name: str, scheme: Scheme) -> bool:
    """Says whether a published base lists a module among those that stay unquantized."""
    listed = scheme.get("llm_int8_skip_modules") or scheme.get("modules_to_not_convert")
    return not should_convert_module(name, listed)


def _experts(base: Any, scheme: Scheme) -> list[Tensor]:
    """Returns the weights of a mixture's experts, without those that the scheme leaves out.

    transformers keeps the experts of a layer in one tensor, which is not a linear layer.
    """
    return [
        weight
        for name, weight in base.named_parameters()
        if "experts" in name and weight.ndim == 3 and not _is_left_out(name, scheme)
    ]


def _packed_bytes(weight: Tensor, scheme: Scheme) -> float:
    """Returns the bytes that a weight takes once it is quantized, with its scales."""
    match scheme["quant_method"]:
        case "bitsandbytes" if scheme.get("load_in_8bit"):
            return weight.numel() + FLOAT32_BYTES * len(weight)
        case "bitsandbytes":
            scale_bytes: float = FLOAT32_BYTES
            if scheme.get("bnb_4bit_use_double_quant"):
                scale_bytes = 1 + FLOAT32_BYTES / _BLOCK_OF_SCALES
            bytes_per_value = 0.5 + scale_bytes / _BLOCK
        case "mxfp4":
            bytes_per_value = 0.5 + 1 / _MXFP4_BLOCK
        case "fp8":
            bytes_per_value = 1
        case _:
            # A group has a scale in half precision, and a packed zero point.
            width = scheme.get("bits", 4) / 8
            group = scheme.get("group_size", 128)
            values_per_group = group if group > 0 else weight.shape[-1]
            bytes_per_value = width + (2 + width) / values_per_group
    return weight.numel() * bytes_per_value
