"""Watches the operators that torch runs, and the tensors that they allocate."""

import math
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from adapterbench.engines.transformers.tensors import Address, storage_of

aten = torch.ops.aten
# Two calls in three on fake tensors only ask for the device, so `Watching` answers those itself.
_DEVICE_OF_A_FAKE = torch.ops.prim.device.default
# These are listed by name, since they exist only once bitsandbytes is imported.
_QUANTIZED_PRODUCTS = {
    f"bitsandbytes::{name}"
    for name in ("gemm_4bit", "gemv_4bit", "int8_scaled_mm", "int8_mixed_scaled_mm")
}


class Operation(NamedTuple):
    """One call of an operator, with the tensors among its arguments and among its results."""

    operator: Any
    read: list[Tensor]
    written: list[Tensor]
    count_flops: Callable[[], int]

    @property
    def flops(self) -> int:
        """The FLOPs, computed only on request so that a failing formula hits no other listener."""
        return self.count_flops()

    @property
    def allocated(self) -> list[Tensor]:
        """The results that have new memory, as opposed to the memory of an argument."""
        not_new: set[Address | None] = {None}
        # `lift_fresh` hands on a tensor that was just made from Python's numbers, so that is new.
        if self.operator is not aten.lift_fresh.default:
            not_new.update(map(storage_of, self.read))
        return [tensor for tensor in self.written if storage_of(tensor) not in not_new]


class Watching(TorchDispatchMode):
    """A context in which the listener is called after each operator that torch runs."""

    def __init__(self, listener: Callable[[Operation], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._listener = listener

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _DEVICE_OF_A_FAKE:
            return args[0].fake_device
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        read = _tensors_in([*args, *kwargs.values()])
        written = _tensors_in([result])
        count_flops = partial(_flops, func, args, kwargs, result)
        self._listener(Operation(func, read, written, count_flops))
        return result


class LiveTensors:
    """Counts the bytes in tensors that were allocated while it listened, and are not yet freed."""

    def __init__(self) -> None:
        self.storages: dict[Address | None, int] = {}
        self.now = self.peak = 0

    def note(self, operation: Operation) -> None:
        for tensor in operation.allocated:
            storage = tensor.untyped_storage()
            place = storage_of(tensor)
            if place in self.storages:
                continue
            if isinstance(tensor, FakeTensor) or not tensor.is_meta:
                self.storages[place] = storage.nbytes()
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, place)
        self.peak = max(self.peak, self.now)

    def _free(self, place: Address | None) -> None:
        self.now -= self.storages.pop(place)


def _flops(operator: Any, args: Any, kwargs: Any, result: Any) -> int:
    if operator.name() in _QUANTIZED_PRODUCTS:
        return 2 * _tensors_in([result])[0].numel() * int(args[0].shape[-1])
    formula = _FLOPS.get(operator.overloadpacket)
    return int(formula(*args, **kwargs, out_val=result)) if formula else 0


def _attention_flops(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> int:
    return 2 * math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])


# torch has no formula for the CPU's kernel, and up to 2.11 its own fail where heads share keys.
_ATTENTION = (
    aten._scaled_dot_product_flash_attention_for_cpu,
    aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_efficient_attention,
    aten._scaled_dot_product_cudnn_attention,
)
_FLOPS = flop_registry | dict.fromkeys(_ATTENTION, _attention_flops)


def _tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Returns the tensors among an operator's arguments or results, also those inside lists."""
    nested = (value if type(value) in (list, tuple) else (value,) for value in values)
    return [item for items in nested for item in items if isinstance(item, Tensor)]
