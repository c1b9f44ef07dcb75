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

from adapterbench.engines.transformers.arms.sharing import Module
from adapterbench.engines.transformers.tensors import Address, address, storage_of

_FACTORIES = {getattr(torch.ops.aten, name) for name in ("empty", "zeros", "ones", "full")}
# A new tensor with more elements than this is made fake.
_LARGE = 2**20
_CPU = torch.device("cpu")


class Fakes(TorchDispatchMode):
    """Makes fake tensors, and runs operators on them.

    While this mode is on, a large new tensor is fake too, such as a static cache.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._result_layouts: dict[object, tuple[Any, ...]] = {}

    def like(self, tensor: Tensor) -> Tensor:
        """Returns a fake tensor with the shape, strides and dtype of `tensor`."""
        return self._new(*_layout(tensor))

    def fill(self, model: Module) -> Module:
        """Swaps every meta tensor for a fake one, in place. Tied weights stay tied."""
        made: dict[tuple[Address, torch.Size], Tensor] = {}
        for module in model.modules():
            tables = [value for value in vars(module).values() if isinstance(value, dict)]
            for held in (vars(module), *tables):
                for name, tensor in held.items():
                    if isinstance(tensor, Tensor) and tensor.is_meta:
                        key = (address(tensor), tensor.shape)
                        if key not in made:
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
        if key in self._result_layouts:
            return self._new(*self._result_layouts[key])
        result = func(*args, **kwargs)
        sources = {storage_of(arg) for arg in args if isinstance(arg, Tensor)}
        if isinstance(result, FakeTensor) and storage_of(result) not in sources:
            self._result_layouts[key] = _layout(result)
        return result

    def _new(self, shape: Any, stride: Any, dtype: torch.dtype) -> Tensor:
        meta = torch.empty_strided(shape, stride, dtype=dtype, device="meta")
        return FakeTensor(self._mode, meta, _CPU)


def _grouped_product(left: Tensor, right: Tensor, offs: Tensor | None = None, **_: Any) -> Tensor:
    """Returns an empty result for `_grouped_mm`, which multiplies a mixture's experts.

    torch runs that operator in any dtype, but works out its shape only in bfloat16.
    """
    if left.ndim != right.ndim:
        return left.new_empty(left.shape[-2], right.shape[-1])
    groups = len(left) if offs is None else len(offs)
    return left.new_empty(groups, left.shape[-2], right.shape[-1])


@cache
def _makes_one_tensor(operator: Any) -> bool:
    """Checks that an operator returns one new tensor, whose shape does not depend on values."""
    returns = operator._schema.returns
    shape_needs_values = torch.Tag.dynamic_output_shape in operator.tags
    return len(returns) == 1 and not (returns[0].alias_info or shape_needs_values)


def _layout(value: Any) -> Any:
    """Returns a hashable description of a value, with each tensor's shape, strides and dtype."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_layout, value))
    return type(value), value
