"""Runs a model of half precision in float32, without the memory for a second copy of it."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

_HALF_PRECISION = (torch.float16, torch.bfloat16)


class InFloat32(TorchDispatchMode):
    """Widens the inputs of each operator, so that a weight is in float32 only while it is used."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A view and a write need the tensor itself, and a quantizer's operator its own dtypes.
        if func.namespace == "aten" and not (func.is_view or func._schema.is_mutable):
            args, kwargs = tree_map_only(Tensor, _widened, (args, kwargs))
        return func(*args, **kwargs)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _HALF_PRECISION else tensor
