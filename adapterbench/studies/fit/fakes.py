"""Runs a model whose weights have shapes and no values.

Token ids and masks stay real. transformers picks its attention kernel by a mask's values, and
with a fake one would take a path that needs more memory.
"""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from adapterbench.worker.arms.sharing import Module
from adapterbench.worker.tensors import Address, address, storage_of

_FACTORIES = {getattr(torch.ops.aten, name) for name in ("empty", "zeros", "ones", "full")}
_LARGE = 2**20
_CPU = torch.device("cpu")


class Fakes(TorchDispatchMode):
    """While it is on, a large new tensor is fake too, such as a static cache."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._made_before: dict[object, tuple[Any, ...]] = {}

    def like(self, tensor: Tensor) -> Tensor:
        return self._new(*_layout(tensor))

    def fill(self, model: Module) -> Module:
        """Swaps every meta tensor of a copy for a fake one. Tied weights stay tied."""
        made: dict[tuple[Address, torch.Size], Tensor] = {}
        for module in model.modules():
            tables = [value for value in vars(module).values() if isinstance(value, dict)]
            for held in (vars(module), *tables):
                for name, tensor in held.items():
                    if isinstance(tensor, Tensor) and tensor.is_meta:
                        if (key := (address(tensor), tensor.shape)) not in made:
                            made[key] = self.like(tensor)
                            if isinstance(tensor, nn.Parameter):
                                made[key] = nn.Parameter(made[key], tensor.requires_grad)
                        held[name] = made[key]
        return model

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket in _FACTORIES and math.prod(args[0]) > _LARGE:
            with self._mode:
                return func(*args, **kwargs)
        if func is torch.ops.aten._grouped_mm.default:
            return _grouped_product(*args, **kwargs)
        if not (_makes_one_tensor(func) and any(isinstance(arg, FakeTensor) for arg in args)):
            return func(*args, **kwargs)
        # Every block of a model repeats the calls of the first, and torch's own cache is slow.
        key = func, _layout(args), _layout([*kwargs.items()])
        if key in self._made_before:
            return self._new(*self._made_before[key])
        result = func(*args, **kwargs)
        sources = {storage_of(arg) for arg in args if isinstance(arg, Tensor)}
        if isinstance(result, FakeTensor) and storage_of(result) not in sources:
            self._made_before[key] = _layout(result)
        return result

    def _new(self, shape: Any, stride: Any, dtype: torch.dtype) -> Tensor:
        meta = torch.empty_strided(shape, stride, dtype=dtype, device="meta")
        return FakeTensor(self._mode, meta, _CPU)


def _grouped_product(left: Tensor, right: Tensor, offs: Tensor | None = None, **_: Any) -> Tensor:
    """Of a mixture's experts. torch works out its shape in bfloat16 alone, and runs it in any."""
    if left.ndim != right.ndim:
        return left.new_empty(left.shape[-2], right.shape[-1])
    return left.new_empty(len(left if offs is None else offs), left.shape[-2], right.shape[-1])


@cache
def _makes_one_tensor(operator: Any) -> bool:
    returns = operator._schema.returns
    by_values = torch.Tag.dynamic_output_shape in operator.tags
    return len(returns) == 1 and not (returns[0].alias_info or by_values)


def _layout(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_layout, value)) if isinstance(value, list | tuple) else (type(value), value)
