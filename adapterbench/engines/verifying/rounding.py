"""Runs a float32 model as if it had less precision, to show how far rounding alone moves it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from adapterbench.engines.transformers.passes.gaps import InFloat32

# Quantizers give each block of about this many values a scale of its own.
_BLOCK = 32
# From this many bits up, weights are in half precision, and not quantized.
_HALF_BITS = 12


class Precision(NamedTuple):
    dtype: torch.dtype = torch.bfloat16
    """The dtype in which it computes. A server that does not say is taken to use the coarsest."""
    bits: int | None = None
    """The bits of a weight, if the weights are quantized."""

    @classmethod
    def with_weights_of(cls, bits: int) -> "Precision":
        return cls(bits=bits) if bits < _HALF_BITS else cls()

    def __str__(self) -> str:
        return f"{self.bits}-bit weights" if self.bits else str(self.dtype).removeprefix("torch.")


@contextmanager
def rounded_to(precision: Precision) -> Iterator[None]:
    """Rounds the values that each operator reads. No weight is changed, or copied for long."""
    quantizing = _Quantizing(precision.bits) if precision.bits else nullcontext()
    with InFloat32(rounded_to=precision.dtype), quantizing:
        yield


class _Quantizing(TorchFunctionMode):
    """Quantizes each linear layer's weights, and its inputs to 8 bits, as llama.cpp does."""

    def __init__(self, bits: int) -> None:
        super().__init__()
        self._bits = bits

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear:
            inputs, weight, *bias = args
            args = (_quantized(inputs, bits=8), _quantized(weight, self._bits), *bias)
        elif func is torch.addmm:
            # GPT-2's layers call this, with their weights transposed.
            bias, inputs, weight = args
            args = (bias, _quantized(inputs, bits=8), _quantized(weight.T, self._bits).T)
        return func(*args, **(kwargs or {}))


def _quantized(values: Tensor, bits: int) -> Tensor:
    """Rounds each block to even steps between its least and its greatest value."""
    # A thin matrix is an adapter's, which no server quantizes.
    if values.shape[-1] % _BLOCK or (values.ndim == 2 and len(values) < _BLOCK):
        return values
    # `InFloat32` would round each of these steps too.
    with _disable_current_modes():
        blocks = values.float().reshape(-1, _BLOCK)
        least, greatest = blocks.aminmax(dim=1, keepdim=True)
        step = ((greatest - least) / (2**bits - 1)).clamp(min=1e-12)
        rounded: Tensor = ((blocks - least) / step).round() * step + least
        return rounded.reshape(values.shape)
