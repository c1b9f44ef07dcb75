"""Transforms that make a smaller LoRA of a LoRA, or a LoRA of another method."""

from typing import Any

import torch
from torch import Tensor, nn

from adapterbench.engines.transformers.arms.adapter import Adapted
from adapterbench.engines.transformers.arms.base import Base
from adapterbench.engines.transformers.arms.refusals import Unavailable
from adapterbench.engines.transformers.arms.sharing import shared_copy
from adapterbench.errors import first_line
from adapterbench.experiment.methods import INITS_THAT_SPLIT

_RANK_OF_A_CONVERSION = 32


@torch.no_grad()
def cut_to_rank(adapted: Adapted, base: Base, rank: int) -> nn.Module:
    """Keeps the largest singular values of each layer's update."""
    from peft.tuners.lora import LoraLayer

    model: Any = shared_copy(adapted.model)
    config = model.active_peft_config
    name = model.active_adapter
    layers: list[Any] = [layer for layer in model.modules() if isinstance(layer, LoraLayer)]
    _require_trained(adapted)
    if adapted.info.peft_config["peft_type"] != "LORA" or not all(map(_is_plain, layers)):
        raise Unavailable("only a plain LoRA on linear layers can be cut")
    if str(config.init_lora_weights).startswith(INITS_THAT_SPLIT):
        raise Unavailable("its initialisation took a part of the base, which depends on the rank")
    widest = max(layer.r[name] for layer in layers)
    if rank >= widest:
        raise Unavailable(f"its rank is only {widest}")
    for layer in layers:
        down, up = layer.lora_A[name], layer.lora_B[name]
        a, b = _truncated(down.weight.float(), up.weight.float() * layer.scaling[name], rank)
        down.weight = nn.Parameter(a.to(down.weight))
        up.weight = nn.Parameter(b.to(up.weight))
        layer.r[name] = rank
        layer.lora_alpha[name] = rank
        layer.scaling[name] = 1.0
    config.r = config.lora_alpha = rank
    config.rank_pattern = {}
    config.alpha_pattern = {}
    config.use_rslora = False
    cut: nn.Module = model
    return cut


def as_lora(adapted: Adapted, base: Base) -> nn.Module:
    """Converts a trained adapter of another method to a LoRA that approximates it."""
    import peft

    _require_trained(adapted)
    if not hasattr(peft, "convert_to_lora"):
        raise Unavailable("converting needs PEFT 0.19 or later")
    model: Any = shared_copy(adapted.model)
    layers = (layer for layer in model.modules() if hasattr(layer, "base_layer"))
    sides = [getattr(m, side, None) for m in layers for side in ("in_features", "out_features")]
    try:
        rank = min([_RANK_OF_A_CONVERSION, *filter(None, sides)])
        config, weights = peft.convert_to_lora(model, rank)
    except (TypeError, ValueError) as error:
        method = adapted.info.peft_config["peft_type"]
        raise Unavailable(f"PEFT cannot convert this {method}: {first_line(error)}") from error
    config.task_type = model.active_peft_config.task_type

    def attach(copy: Any) -> Any:
        converted = peft.get_peft_model(copy, config)
        peft.set_peft_model_state_dict(converted, weights)
        return converted

    attached: nn.Module = base.derive(base.model, attach)
    return attached


def _require_trained(adapted: Adapted) -> None:
    if adapted.info.weights != "trained":
        raise Unavailable("the adapter is untrained, so it has no update to keep")


def _is_plain(layer: Any) -> bool:
    """Says whether this is a LoRA on a linear layer, with no bias and no extension like DoRA."""
    matrices = [*layer.lora_A.values(), *layer.lora_B.values()]
    is_linear = bool(matrices) and all(type(m) is nn.Linear and m.bias is None for m in matrices)
    return is_linear and not (layer.lora_variant or hasattr(layer, "parameter_name"))


def _truncated(a: Tensor, b: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Returns the A and B of this rank whose product is nearest to `b @ a`.

    The SVD of a small core stands for that of the whole product. If the matrices have a lower rank
    already, they are padded with zeros.
    """
    q_b, r_b = torch.linalg.qr(b)
    q_a, r_a = torch.linalg.qr(a.T)
    u, values, v = torch.linalg.svd(r_b @ r_a.T, full_matrices=False)
    a = v[:rank] @ q_a.T
    b = q_b @ (u[:, :rank] * values[:rank])
    lacking = rank - len(a)
    return nn.functional.pad(a, (0, 0, 0, lacking)), nn.functional.pad(b, (0, lacking))
