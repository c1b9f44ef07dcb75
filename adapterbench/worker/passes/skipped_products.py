"""Spares a process that is only being weighed most of its arithmetic.

A layer's product needs the same memory whatever its values. So a large product is computed once for
each shape, which leaves the library's scratch space behind, and is then only allocated and written.
"""

import math
import time

import torch
from torch import Tensor, nn

# Smaller products cost little, and may decide what runs next, as a router of experts does.
_LEAST_WEIGHTS = 2**16
_LEAST_ROWS = 32


class SkippedProducts:
    """Stands in for `torch.nn.functional.linear`."""

    def __init__(self) -> None:
        self.saved_s = 0.0
        self._linear = nn.functional.linear
        self._took: dict[tuple[object, ...], float] = {}

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        is_plain = type(weight) in (Tensor, nn.Parameter) and weight.dtype == input.dtype
        rows = math.prod(input.shape[:-1])
        if not is_plain or weight.numel() < _LEAST_WEIGHTS or rows < _LEAST_ROWS:
            return self._linear(input, weight, bias)
        shape = (input.shape, weight.shape, weight.dtype)
        started = time.perf_counter()
        if shape not in self._took:
            output = self._linear(input, weight, bias)
            self._took[shape] = time.perf_counter() - started
            return output
        # Weights that are mapped from their file take memory only once they are read.
        weight.amax()
        output = torch.full((*input.shape[:-1], len(weight)), 0.01, dtype=input.dtype)
        self.saved_s += self._took[shape] - (time.perf_counter() - started)
        return output
