"""The optimizers as they take memory on the planned device."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from adapterbench.worker.arms.trainee import OPTIMIZERS, MakeOptimizer

# bitsandbytes keeps the moments of a smaller tensor in float32, and has a scale for each block.
_LEAST_FOR_8_BITS, _BLOCK = 4096, 256


def planned_optimizer(name: str, on_gpu: bool) -> MakeOptimizer:
    if name.endswith("bit"):
        return partial(_InPlaceAdam, in_8_bits=name.endswith("8bit"))
    # On a GPU, torch updates all weights at once, which takes a copy of them.
    return (
        partial(OPTIMIZERS[name], foreach=True) if on_gpu and name == "adamw" else OPTIMIZERS[name]
    )


class _InPlaceAdam(torch.optim.Optimizer):
    """Stands in for those of bitsandbytes, whose kernels need values and no scratch space."""

    def __init__(self, parameters: Iterable[Tensor], rate: float, in_8_bits: bool) -> None:
        super().__init__(parameters, {"lr": rate})
        self._in_8_bits = in_8_bits

    def step(self, closure: Any = None) -> Any:
        for weight in self.param_groups[0]["params"]:
            size = 4 * weight.numel()
            if self._in_8_bits and weight.numel() >= _LEAST_FOR_8_BITS:
                size = weight.numel() + 4 * math.ceil(weight.numel() / _BLOCK)
            if weight.grad is not None and weight not in self.state:
                self.state[weight]["moments"] = weight.new_empty(2 * size, dtype=torch.uint8)
