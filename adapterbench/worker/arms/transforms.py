"""What can be done to an arm's model. Each leaves the model that it is given as it was."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn

from adapterbench.errors import first_line, is_out_of_memory
from adapterbench.worker.arms import methods
from adapterbench.worker.arms.adapter import Adapted
from adapterbench.worker.arms.base import Base
from adapterbench.worker.arms.refusals import Unavailable
from adapterbench.worker.arms.sharing import shared_copy
from adapterbench.worker.tensors import address, tensors_of


def merged(adapted: Adapted, base: Base) -> nn.Module:
    return _merge(adapted, base, lambda copy: copy.merge_and_unload())


def merged_in_place(adapted: Adapted, base: Base) -> nn.Module:
    """PEFT's wrappers stay, so that it can be unmerged."""
    return _merge(adapted, base, lambda copy: copy.merge_adapter() or copy)


def base_dtype(adapted: Adapted, base: Base) -> nn.Module:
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


TRANSFORMS = {each.__name__: each for each in (merged, merged_in_place, base_dtype, dora_cached)}


def _merge(adapted: Adapted, base: Base, merge: Callable[[Any], nn.Module]) -> nn.Module:
    method = adapted.info.peft_config["peft_type"]
    if not methods.can_merge(adapted.model):
        raise Unavailable(f"{method} has no weight update to merge into the base")
    try:
        folded = base.derive(adapted.model, merge)
        if base.experiment.settings.quantized:
            _try_quantized_layers(shared_copy(folded).eval())
    except (ValueError, TypeError, AttributeError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        why = f": {first_line(error)}" if str(error) else ""
        raise Unavailable(f"PEFT cannot merge this {method}{why}") from error
    return folded


@torch.no_grad()
def _try_quantized_layers(model: Any) -> None:
    """Some methods merge without complaint, into weights that no longer fit their scales."""
    for layer in model.modules():
        if type(layer).__module__.startswith("bitsandbytes") and hasattr(layer, "in_features"):
            layer(torch.ones(1, layer.in_features, dtype=model.dtype, device=layer.weight.device))
