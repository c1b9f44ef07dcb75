"""Lists the transforms, each of which makes another form of an adapter. Two are defined here.

An `ArmSpec` names its transform by the function's name. Each leaves the model that it is given as
it was.
"""

from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

from torch import nn

from adapterbench.engines.transformers.arms.adapter import Adapted
from adapterbench.engines.transformers.arms.base import Base
from adapterbench.engines.transformers.arms.low_rank import as_lora, cut_to_rank
from adapterbench.engines.transformers.arms.merging import merged, merged_in_place
from adapterbench.engines.transformers.arms.precisions import (
    merged_dequantized,
    merged_into_4bit,
    merged_then_quantized,
    merged_unquantized,
    on_4bit,
)
from adapterbench.engines.transformers.arms.refusals import Unavailable
from adapterbench.engines.transformers.arms.sharing import shared_copy
from adapterbench.engines.transformers.tensors import address, tensors_of


def base_dtype(adapted: Adapted, base: Base) -> nn.Module:
    """Casts the adapter's tensors to the base's dtype."""
    dtype: Any = base.model.dtype
    wider = {address(t) for t in adapted.tensors if t.is_floating_point() and t.dtype != dtype}
    if not wider:
        raise Unavailable("the adapter has the base's dtype already")
    model = shared_copy(adapted.model)
    for tensor in list(tensors_of(model)):
        if address(tensor) in wider:
            tensor.data = tensor.data.to(dtype)
    return model


def dora_cached(adapted: Adapted, base: Base) -> nn.Module:
    """Turns PEFT's cache on for the DoRA layers of this arm alone."""
    from peft import helpers
    from peft.tuners.lora.dora import DoraLinearLayer

    if not hasattr(helpers, "DoraCaching"):
        raise Unavailable("caching needs PEFT 0.19 or later")

    def cached_forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        # PEFT's switch is global, and the other arms must not see it on.
        with helpers.DoraCaching():
            return type(layer).forward(layer, *args, **kwargs)

    model = shared_copy(adapted.model)
    for module in model.modules():
        if isinstance(module, DoraLinearLayer):
            vars(module)["forward"] = MethodType(cached_forward, module)
    return model


_ALL: Sequence[Callable[..., nn.Module]] = (
    merged,
    merged_in_place,
    base_dtype,
    dora_cached,
    cut_to_rank,
    as_lora,
    merged_unquantized,
    merged_then_quantized,
    merged_into_4bit,
    merged_dequantized,
    on_4bit,
)
TRANSFORMS = {each.__name__: each for each in _ALL}
