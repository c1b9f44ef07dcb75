"""What bitsandbytes would make of a base. Its kernels need values, so this goes by the shapes."""

from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from adapterbench.experiment.settings import BenchmarkConfig
from adapterbench.worker.passes.tensor_peaks import Parts

_BLOCK, _BLOCK_OF_SCALES = 64, 256


def quantized(parts: Parts, base: Any, settings: BenchmarkConfig) -> Parts:
    if not settings.quantized:
        return parts
    layers = [layer for layer in base.modules() if isinstance(layer, nn.Linear | Conv1D)]
    head = base.get_output_embeddings() or layers[-1]
    weights = [layer.weight for layer in layers if layer is not head]
    if settings.use_8bit:
        packed = sum(weight.numel() + 4 * len(weight) for weight in weights)
    else:
        scale = 1 + 4 / _BLOCK_OF_SCALES if settings.bnb_4bit_use_double_quant else 4
        packed = round(sum(weight.numel() for weight in weights) * (0.5 + scale / _BLOCK))
    return parts | {
        "weights": parts["weights"] - sum(weight.nbytes for weight in weights) + packed,
        # A layer is unpacked for each call.
        "activations": parts["activations"] + max(weight.nbytes for weight in weights),
    }
