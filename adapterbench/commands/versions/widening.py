"""Copies models to float32, since the rounding of half precision can hide a change to PEFT."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from adapterbench.engines.transformers.arms.sharing import shared_copy
from adapterbench.engines.transformers.passes.gaps import rounding_of
from adapterbench.engines.transformers.tasks.interface import Workload
from adapterbench.engines.transformers.tensors import size_in_bytes, tensors_of
from adapterbench.schema.events import Note, Report
from adapterbench.schema.sections import OutputDifference

# One float32 copy is needed at a time, with room to work in. This is a multiple of the base's size.
_MEMORY_FACTOR = 3


def is_coarse(workload: Workload) -> bool:
    """Returns whether the base computes in a dtype that is coarser than float32."""
    return rounding_of(workload.model) > torch.finfo(torch.float32).eps


def can_widen(workload: Workload) -> bool:
    """Returns whether a float32 copy of the model would fit in memory and accept the inputs."""
    needed = _MEMORY_FACTOR * size_in_bytes(tensors_of(workload.model))
    # A pipeline and a processor of images or sound give the model inputs in its own dtype.
    reads_tokens = workload.experiment.settings.task in ("text-generation", "seq2seq")
    return reads_tokens and needed < workload.device.free_bytes()


def widened(model: nn.Module) -> Any:
    """Returns a copy of the model that computes in float32. Quantized weights stay packed."""
    copy: Any = shared_copy(model)
    for tensor in (*copy.parameters(), *copy.buffers()):
        if tensor.is_floating_point() and not hasattr(tensor, "quant_state"):
            tensor.data = tensor.data.float()
    for layer in copy.modules():
        if getattr(layer, "compute_dtype", None):
            layer.compute_dtype = torch.float32
    return copy


def without_equality(
    found: Mapping[str, OutputDifference], report: Report
) -> dict[str, OutputDifference]:
    """Turns each finding of "unchanged" into "not compared", and warns of that.

    A clear change stands, but equality within the rounding of half precision would be no answer.
    """
    report(
        Note(
            "Half precision hides a small change, and the model cannot be copied to float32 "
            "here. To show that the outputs are equal, run it with --set dtype=float32."
        )
    )
    return {kind: OutputDifference() if each.unchanged else each for kind, each in found.items()}
