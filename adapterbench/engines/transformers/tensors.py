"""Looks inside a model: its config, its tensors, and the memory that those really hold."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor

Address = tuple[str, int]
"""A device, and a place in its memory."""


def address(tensor: Tensor) -> Address:
    """Returns a key that is equal for tensors in the same memory, as tied or shared weights are."""
    if _has_no_memory(tensor):
        return "none", tensor.untyped_storage()._cdata + tensor.storage_offset()
    return str(tensor.device), tensor.data_ptr()


def storage_of(tensor: Tensor) -> Address | None:
    """Returns a key that is equal for all views of one storage, or None for a sparse tensor."""
    if tensor.layout != torch.strided:
        return None
    if _has_no_memory(tensor):
        return "none", tensor.untyped_storage()._cdata
    return str(tensor.device), tensor.untyped_storage().data_ptr()


def _has_no_memory(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor) or tensor.is_meta


def unwrapped(model: Any) -> Any:
    """Returns the model inside a PEFT model, or else the model itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def text_config(model: Any) -> Any:
    """Returns the config of the language model, also in a model that has other parts."""
    config = unwrapped(model).config
    return config.get_text_config() if hasattr(config, "get_text_config") else config


def tensors_of(model: nn.Module) -> Iterator[Tensor]:
    """Yields parameters and buffers, and the scales that bitsandbytes keeps beside them."""
    for module in model.modules():
        yield from module.buffers(recurse=False)
        for parameter in module.parameters(recurse=False):
            yield parameter
            yield from _scales(getattr(parameter, "quant_state", None))
            # An 8-bit layer moves its scales from the weight to its state on first use.
            for holder in (parameter, getattr(module, "state", None)):
                if isinstance(scales := getattr(holder, "SCB", None), Tensor):
                    yield scales


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(chain(model.named_parameters(), model.named_buffers()))


def unique(tensors: Iterable[Tensor]) -> dict[Address, Tensor]:
    return {address(tensor): tensor for tensor in tensors}


def size_in_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in unique(tensors).values())


def count_parameters(parameters: Iterable[Tensor]) -> int:
    """Counts each tensor once, and a packed 4-bit weight as the weights that it stands for."""
    count = 0
    for tensor in unique(parameters).values():
        quant_state = getattr(tensor, "quant_state", None)
        shape = getattr(quant_state, "shape", None) or tensor.shape
        count += shape.numel()
    return count


def dtypes(tensors: Iterable[Tensor]) -> list[str]:
    kinds = (getattr(tensor, "quant_type", None) or tensor.dtype for tensor in tensors)
    return sorted({str(kind).removeprefix("torch.") for kind in kinds})


def _scales(state: Any) -> Iterator[Tensor]:
    """Yields the tensors of a 4-bit weight's state, with those of a double quantization."""
    if state is not None:
        yield from (value for value in vars(state).values() if isinstance(value, Tensor))
        yield from _scales(getattr(state, "state2", None))
