"""The optimizers as they take memory on the planned device."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from adapterbench.worker.arms.trainee import OPTIMIZERS, MakeOptimizer

# bitsandbytes keeps the moments of a smaller tensor in float32, and has a scale for each block.
_LEAST_FOR_8_BITS = 4096
_BLOCK = 256
_FLOAT32_BYTES = 4


def planned_optimizer(name: str, on_gpu: bool) -> MakeOptimizer:
    """Returns a maker of an optimizer that takes the memory that `name` would on the device."""
    if name.endswith("bit"):
        return partial(_InPlaceAdam, in_8_bits=name.endswith("8bit"))
    # On a GPU, torch updates all weights at once, which takes a copy of them.
    if on_gpu and name == "adamw":
        return partial(OPTIMIZERS[name], foreach=True)
    return OPTIMIZERS[name]


class _InPlaceAdam(torch.optim.Optimizer):
    """Stands in for the optimizers of bitsandbytes, whose kernels cannot run without values.

    Those kernels take no scratch space, so this only allocates Adam's two moments.
    """

    def __init__(self, parameters: Iterable[Tensor], rate: float, in_8_bits: bool) -> None:
        super().__init__(parameters, {"lr": rate})
        self._in_8_bits = in_8_bits

    def step(self, closure: Any = None) -> Any:
        for weight in self.param_groups[0]["params"]:
            moment_bytes = _FLOAT32_BYTES * weight.numel()
            if self._in_8_bits and weight.numel() >= _LEAST_FOR_8_BITS:
                moment_bytes = weight.numel() + _FLOAT32_BYTES * math.ceil(weight.numel() / _BLOCK)
            if weight.grad is not None and weight not in self.state:
                self.state[weight]["moments"] = weight.new_empty(
                    2 * moment_bytes, dtype=torch.uint8
                )
