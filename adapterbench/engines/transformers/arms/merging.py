"""Folds an adapter into its base's weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from adapterbench.engines.transformers.arms import methods
from adapterbench.engines.transformers.arms.adapter import Adapted
from adapterbench.engines.transformers.arms.base import Base
from adapterbench.engines.transformers.arms.refusals import Unavailable
from adapterbench.engines.transformers.arms.sharing import shared_copy
from adapterbench.errors import first_line, is_out_of_memory


def merged(adapted: Adapted, base: Base) -> nn.Module:
    return _merge(adapted, base, lambda copy: copy.merge_and_unload())


def merged_in_place(adapted: Adapted, base: Base) -> nn.Module:
    """Merges the adapter but keeps PEFT's wrappers, so that it can be unmerged."""

    def merge(copy: Any) -> Any:
        copy.merge_adapter()
        return copy

    return _merge(adapted, base, merge)


def require_mergeable(adapted: Adapted) -> None:
    if not methods.can_merge(adapted.model):
        method = adapted.info.peft_config["peft_type"]
        raise Unavailable(f"{method} has no weight update to merge into the base")


def _merge(adapted: Adapted, base: Base, merge: Callable[[Any], nn.Module]) -> nn.Module:
    method = adapted.info.peft_config["peft_type"]
    require_mergeable(adapted)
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
    """Runs each quantized layer once, so that a broken one raises.

    Some methods merge without complaint, into weights that no longer fit their scales.
    """
    for layer in model.modules():
        if type(layer).__module__.startswith("bitsandbytes") and hasattr(layer, "in_features"):
            layer(torch.ones(1, layer.in_features, dtype=model.dtype, device=layer.weight.device))
