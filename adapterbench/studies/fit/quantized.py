"""What a quantizer makes of a base. Its kernels need values, so this goes by the shapes."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from adapterbench.experiment.settings import BenchmarkConfig
from adapterbench.worker.passes.tensor_peaks import Parts
from adapterbench.worker.tensors import address

Scheme = Mapping[str, Any]
"""A `quantization_config`. An empty one leaves the base as it is."""
METHODS = ("bitsandbytes", "gptq", "awq", "fp8", "mxfp4")
_BLOCK, _BLOCK_OF_SCALES = 64, 256


def scheme_of(settings: BenchmarkConfig, published: Scheme) -> Scheme:
    if not settings.quantized:
        return published
    return {
        "quant_method": "bitsandbytes",
        "load_in_8bit": settings.use_8bit,
        "bnb_4bit_use_double_quant": settings.bnb_4bit_use_double_quant,
    }


def quantized(parts: Parts, base: Any, scheme: Scheme, trains: bool) -> Parts:
    if not (weights := _packed_weights(base, scheme, trains)):
        return parts
    saved = sum(weight.nbytes - _packed_bytes(weight, scheme) for weight in weights)
    return parts | {
        "weights": parts["weights"] - round(saved),
        # A layer is unpacked for each call.
        "activations": parts["activations"] + max(weight.nbytes for weight in weights),
    }


def prepare_as_for_kbit_training(model: nn.Module, base: Any) -> None:
    """PEFT's recipe puts what is not packed in float32. A packed layer casts there and back."""
    packed = {address(w) for w in _packed_weights(base, {"quant_method": "bitsandbytes"}, True)}
    for layer in model.modules():
        if isinstance(layer, nn.Linear | Conv1D) and address(layer.weight) in packed:
            layer.register_forward_pre_hook(lambda own, given: given[0].to(own.weight.dtype))
            layer.register_forward_hook(lambda own, given, output: output.float())
        else:
            for weight in layer.parameters(recurse=False):
                weight.data = weight.data.float()


def caveat(base: Any, scheme: Scheme) -> str | None:
    size = sum(weight.nbytes for weight in _experts(base)) / 2**30
    if size and scheme.get("quant_method") == "bitsandbytes":
        return f"bitsandbytes leaves the experts unquantized, and they take {size:.1f} GiB."
    if scheme.get("quant_method") == "mxfp4":
        return f"MXFP4 has no backward pass, so training unpacks the experts, to {size:.1f} GiB."
    return None


def _packed_weights(base: Any, scheme: Scheme, trains: bool) -> list[Tensor]:
    if not (method := scheme.get("quant_method")):
        return []
    if method == "mxfp4":
        return [] if trains else _experts(base)
    layers = [layer for layer in base.modules() if isinstance(layer, nn.Linear | Conv1D)]
    head = base.get_output_embeddings() or layers[-1]
    weights: list[Tensor] = [layer.weight for layer in layers if layer is not head]
    return weights if method == "bitsandbytes" else [*weights, *_experts(base)]


def _experts(base: Any) -> list[Tensor]:
    """transformers keeps those of a layer in one tensor, which is no linear layer."""
    return [
        weight for name, weight in base.named_parameters() if "experts" in name and weight.ndim == 3
    ]


def _packed_bytes(weight: Tensor, scheme: Scheme) -> float:
    match scheme["quant_method"]:
        case "bitsandbytes" if scheme.get("load_in_8bit"):
            return weight.numel() + 4 * len(weight)
        case "bitsandbytes":
            scale = 1 + 4 / _BLOCK_OF_SCALES if scheme.get("bnb_4bit_use_double_quant") else 4
            each = 0.5 + scale / _BLOCK
        case "mxfp4":
            each = 0.5 + 1 / 32
        case "fp8":
            each = 1
        case _:
            # A group has a scale in half precision, and a packed zero point.
            width, group = scheme.get("bits", 4) / 8, scheme.get("group_size", 128)
            each = width + (2 + width) / (group if group > 0 else weight.shape[-1])
    return weight.numel() * each
