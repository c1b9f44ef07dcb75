"""Lets arms share one set of frozen weights, without any of them changing the others."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from adapterbench.engines.transformers.tensors import (
    Address,
    address,
    storage_of,
    tensors_of,
    unique,
)

Module = TypeVar("Module", bound=nn.Module)

# `checksum` adds this many values at a time, read as integers of the same number of bytes.
_VALUES_PER_PIECE = 2**18
_SAME_WIDTH = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def shared_copy(model: Module) -> Module:
    """Returns a copy with new modules and new tensor objects over the same memory."""
    copies: dict[int, Any] = {id(parameter): _alias(parameter) for parameter in model.parameters()}
    # Every module has a dozen tables of hooks. Most are empty, and deepcopy is slow at those.
    for module in model.modules():
        for value in vars(module).values():
            if type(value) in (dict, OrderedDict, set) and not value:
                copies[id(value)] = type(value)()
    with _AliasOnCopy():
        return copy.deepcopy(model, copies)


def derive(
    model: nn.Module, change: Callable[[Any], Module], written: set[Address | None] | None = None
) -> Module:
    """Applies `change` to a copy that owns only the weights that `change` wrote to.

    Merging and some initialisations write in place, and which weights they touch depends on the
    method. Copying all of them first would double the memory of a large model. Their storages are
    added to `written`.
    """
    copied = shared_copy(model)
    with _CopyOnWrite(tensors_of(model)) as watch:
        changed = change(copied)
    if written is not None:
        written.update(watch.clones)
    for tensor in list(tensors_of(changed)):
        if storage_of(tensor) in watch.clones:
            tensor.data = watch.redirected(tensor)
    return changed


def unshare(model: Module, storages: Container[Address | None]) -> Module:
    """Gives a copy its own memory for the tensors in these storages."""
    clones: dict[tuple[Address, torch.Size], Tensor] = {}
    for tensor in list(tensors_of(model)):
        if storage_of(tensor) in storages:
            # Tied weights stay tied.
            key = address(tensor), tensor.shape
            if key not in clones:
                clones[key] = tensor.data.clone()
            tensor.data = clones[key]
    return model


def checksum(tensors: Iterable[Tensor]) -> list[int]:
    """Returns the sum of each tensor's bits, added in pieces to avoid a large temporary."""
    sums = []
    for tensor in unique(tensors).values():
        bits = tensor.data.reshape(-1).view(_SAME_WIDTH[tensor.element_size()])
        sums.append(int(sum(piece.sum() for piece in bits.split(_VALUES_PER_PIECE))))
    return sums


class _AliasOnCopy(TorchFunctionMode):
    """Makes `deepcopy` share the memory of plain tensors.

    It reaches them wherever a module keeps them, such as in a quantizer's state.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return args[0].detach()
        return func(*args, **(kwargs or {}))


def _alias(tensor: nn.Parameter) -> Tensor:
    """Returns a new parameter of the same class over the same memory."""
    # The constructors of quantized parameters would quantize again.
    alias: Tensor = Tensor._make_subclass(type(tensor), tensor.data, tensor.requires_grad)
    vars(alias).update(vars(tensor))
    # On some CPUs a 4-bit layer repacks its weight on first use, and notes that in this state.
    if state := vars(tensor).get("quant_state"):
        vars(alias)["quant_state"] = copy.copy(state)
    return alias


class _CopyOnWrite(TorchDispatchMode):
    """Clones a watched storage at the first write, and gives later operations the clone."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._watched = {storage_of(tensor) for tensor in tensors if tensor.data_ptr()}
        self.clones: dict[Address | None, torch.UntypedStorage] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        for position, argument in enumerate(func._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                value = args[position] if position < len(args) else kwargs.get(argument.name)
                tree_map_only(Tensor, self._clone, value)
        if self.clones:
            args, kwargs = tree_map_only(Tensor, self.redirected, (args, kwargs))
        return func(*args, **kwargs)

    def redirected(self, tensor: Tensor) -> Tensor:
        """Returns the same view on the clone of the tensor's storage, if that has been cloned."""
        clone = self.clones.get(storage_of(tensor))
        if clone is None:
            return tensor
        empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return empty.set_(clone, tensor.storage_offset(), tensor.shape, tensor.stride())

    def _clone(self, tensor: Tensor) -> None:
        storage = storage_of(tensor)
        if storage in self._watched and storage not in self.clones:
            self.clones[storage] = tensor.untyped_storage().clone()
