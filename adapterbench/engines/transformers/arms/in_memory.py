"""Takes apart a PEFT model that its owner goes on using. Only copies are ever changed."""

from typing import Any

from accelerate.utils import extract_model_from_parallel
from torch import Tensor, nn

from adapterbench.engines.transformers.arms.sharing import derive, shared_copy
from adapterbench.engines.transformers.tensors import (
    address,
    tensors_of,
    text_config,
    unique,
    unwrapped,
)
from adapterbench.errors import InputError


def active_adapter_of(model: Any) -> Any:
    """Returns a copy of the model with only its active adapters, switched on and unmerged."""
    from peft import PeftModel

    # This takes off torch.compile's and DistributedDataParallel's wrappers.
    model = extract_model_from_parallel(model, keep_torch_compile=False)
    if not isinstance(model, PeftModel):
        raise InputError(
            f"model: a {type(model).__name__} is no PeftModel. Pass what get_peft_model or "
            "PeftModel.from_pretrained returned."
        )
    if any(tensor.is_meta for tensor in model.parameters()):
        raise InputError("model: some of its weights are offloaded. Load it whole on its devices.")
    return derive(model, _prepare_for_inference)


def _prepare_for_inference(copy: Any) -> Any:
    # A Trainer in mixed precision leaves its autocast around `forward`.
    copy = extract_model_from_parallel(copy, keep_fp32_wrapper=False)
    if any(vars(module).get("merged_adapters") for module in copy.modules()):
        copy.unmerge_adapter()
    if any(vars(module).get("_disable_adapters") for module in copy.modules()):
        copy.base_model.enable_adapter_layers()
    active = list(copy.active_adapters)
    copy.active_adapter = active[0]
    copy.eval()
    if copy.active_peft_config.is_prompt_learning:
        _fold_prompt_encoder(copy)
    elif not hasattr(copy, "xlora_config"):
        _delete_adapters(copy, copy.peft_config.keys() - active)
    return copy


def _fold_prompt_encoder(copy: Any) -> None:
    """Replaces a prompt encoder by the table of its outputs, which is what PEFT saves to deploy."""
    encoder = copy.prompt_encoder[copy.active_adapter]
    layers = [name for name, _ in encoder.named_children() if name != "embedding"]
    if layers:
        table = copy.get_prompt_embedding_to_save(copy.active_adapter)
        encoder.embedding = nn.Embedding.from_pretrained(table.to(encoder.embedding.weight.device))
        for name in layers:
            delattr(encoder, name)


def _delete_adapters(copy: Any, names: set[str]) -> None:
    from peft.tuners.tuners_utils import BaseTunerLayer

    if not names:
        return
    for name in names:
        copy.delete_adapter(name)
    # PEFT leaves their wrappers, which would be timed.
    for path, layer in list(copy.named_modules()):
        if isinstance(layer, BaseTunerLayer) and not layer._all_available_adapter_names():
            copy.set_submodule(path, layer.get_base_layer())


def base_of(adapted: Any) -> Any:
    """Returns a copy of the model without its adapter, over the same weights."""
    from peft.utils.other import AuxiliaryTrainingWrapper

    copy = shared_copy(adapted)
    # `unload` would leave the trained copy of such a module in the base.
    for name, module in list(copy.named_modules()):
        if isinstance(module, AuxiliaryTrainingWrapper):
            copy.set_submodule(name, module.original_module)
    if hasattr(copy, "unload"):
        base = copy.unload()
    else:
        if hasattr(copy.base_model, "disable_adapter_layers"):
            copy.base_model.disable_adapter_layers()
        base = copy.get_base_model()
    if any(type(module).__module__.startswith("peft.") for module in base.modules()):
        raise InputError(
            "model: PEFT cannot take this adapter off its base. Save it, and run that folder."
        )
    return base


def adopt(adapted: Any, base: Any) -> tuple[Any, list[Tensor]]:
    """Returns a copy of `adapted` that is set up like `base`, and the tensors that they share."""
    copy = shared_copy(adapted)
    if generation_config := getattr(base, "generation_config", None):
        for holder in (copy, copy.base_model):
            vars(holder).pop("generation_config", None)
        unwrapped(copy).generation_config = generation_config
    for key in ("use_cache", "pad_token_id"):
        if hasattr(text_config(base), key):
            setattr(text_config(copy), key, getattr(text_config(base), key))
    shared = unique(tensors_of(base))
    return copy, [tensor for tensor in tensors_of(copy) if address(tensor) in shared]
