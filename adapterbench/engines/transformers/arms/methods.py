"""What differs between PEFT methods: what one needs to be built or called, and what it can do.

Some need task ids, experts or context tokens. Not all can be merged, mixed or hot-swapped.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from adapterbench.engines.transformers.arms.base import Base
from adapterbench.engines.transformers.arms.refusals import Unavailable
from adapterbench.engines.transformers.arms.sharing import shared_copy
from adapterbench.errors import InputError
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.methods import FIELDS_THAT_BAR_HOT_SWAP, quirks_of
from adapterbench.files import label

# An X-LoRA that names no experts gets this many untrained ones.
FRESH_EXPERTS = 2
# A CPT adapter that names no context tokens gets those of this text.
CONTEXT = (
    "Question: What is the capital of Peru?\nAnswer: Lima\n\n"
    "Question: How many legs has a spider?\nAnswer: Eight\n\n"
)


def call_arguments(model: Any, input_ids: torch.Tensor, beams: int = 1) -> dict[str, Any]:
    """Returns the extra arguments of a call. A method with several tasks is asked for its first."""
    kind = quirks_of(_method(model)).task_ids
    if not kind:
        return {}
    count = len(input_ids)
    if kind == "per beam":
        count *= beams
    return {"task_ids": input_ids.new_zeros(count)}


def virtual_tokens(model: Any) -> int:
    return _field(model, "num_virtual_tokens") or 0


def can_merge(model: Any) -> bool:
    return hasattr(model, "merge_and_unload") and not quirks_of(_method(model)).has_experts


def why_not_mix(model: Any) -> str | None:
    """Returns the reason if PEFT cannot mix such adapters in one batch, or else None.

    Methods that cannot mix take `adapter_names` without a word, and run the active adapter.
    """
    method = "DoRA" if _field(model, "use_dora") else _method(model)
    hooked = hasattr(model.base_model, "_enable_peft_forward_hooks")
    able = hooked and method != "DoRA" and not quirks_of(method).has_experts
    return None if able else f"PEFT cannot mix {method} adapters in one batch"


def hot_swap(model: Any, folder: str, name: str, device: str) -> None:
    from peft.utils.hotswap import CONFIG_KEYS_TO_CHECK, hotswap_adapter

    if _method(model) not in CONFIG_KEYS_TO_CHECK:
        able = " and ".join(kind.value for kind in CONFIG_KEYS_TO_CHECK)
        raise Unavailable(f"PEFT hot-swaps only {able}")
    barred = [field for field in FIELDS_THAT_BAR_HOT_SWAP if _field(model, field)]
    if barred:
        raise Unavailable(f"PEFT cannot hot-swap an adapter with {barred[0]}")
    hotswap_adapter(model, folder, name, device)


def caveat(model: Any) -> str | None:
    """Returns a warning if PEFT does something other than what the config and settings ask for."""
    if known := quirks_of(_method(model)).caveat:
        return known
    if any(map(_blind_to_quantization, model.modules())):
        return (
            f"PEFT has no quantized layer for {_method(model)}, and takes the packed weights for "
            "plain ones. The output may be wrong: compare its quality with an unquantized run."
        )
    if _field(model, "alora_invocation_tokens"):
        return "An activated LoRA works only after its invocation tokens. Put them in the prompts."
    butterfly = _method(model) == "BOFT" and _field(model, "boft_n_butterfly_factor") > 1
    if butterfly and not all(vars(m).get("fbd_cuda_available", True) for m in model.modules()):
        return "BOFT's CUDA kernel did not build, so PEFT ran it with boft_n_butterfly_factor=1."
    return None


@contextmanager
def supplied(spec: AdapterSpec, base: Base, model: Any) -> Iterator[dict[str, Any]]:
    """Yields the config fields that we supply for CPT and X-LoRA: context tokens, or experts.

    They stay valid within the context, in which the adapter must be built on `model`.
    """
    config = spec.config
    with ExitStack() as stack:
        # BOFT leaves CXX=gcc behind when its CUDA kernel does not build, which breaks compiling.
        stack.enter_context(patch.dict(os.environ))
        if spec.method == "CPT" and not config.get("cpt_token_ids"):
            ids = base.encode(CONTEXT)
            count = config.get("num_virtual_tokens") or len(ids)
            yield {"cpt_token_ids": [ids[i % len(ids)] for i in range(count)]}
        elif spec.quirks.has_experts:
            folders = [_trained_expert(expert, base) for expert in spec.experts]
            if not folders:
                scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                folders = [_fresh_expert(shared_copy(model), scratch)] * FRESH_EXPERTS
            model.config.use_cache = False
            yield {
                "adapters": {str(index): str(folder) for index, folder in enumerate(folders)},
                "hidden_size": model.config.get_text_config().hidden_size,
            }
        else:
            yield {}


def _blind_to_quantization(layer: Any) -> bool:
    """Returns whether this adapter layer wraps a quantized layer without supporting that."""
    inner = getattr(layer, "base_layer", None) if hasattr(layer, "adapter_layer_names") else None
    aware = type(layer).__module__.endswith(".bnb") or vars(layer).get("quantization_backend")
    return type(inner).__module__.startswith("bitsandbytes") and not aware


def _trained_expert(expert: AdapterSpec, base: Base) -> Path:
    """Returns the folder of a trained expert, after checking that it holds a plain LoRA."""
    assert expert.weights
    # PEFT would loop for ever over any other key.
    odd = [key for key in base.saved.of(expert) if not key.startswith("base_model.model.")]
    if odd:
        raise InputError(
            f"{label(expert.weights)}: {odd[0]} is no tensor of a plain LoRA. Name the experts "
            "that the X-LoRA was built from."
        )
    return expert.weights.parent


def _fresh_expert(base: Any, folder: Path) -> Path:
    """Saves an untrained LoRA in `folder`, and returns the folder."""
    from peft import LoraConfig, get_peft_model

    get_peft_model(base, LoraConfig(r=8)).save_pretrained(str(folder), save_embedding_layers=False)
    return folder


def _method(model: Any) -> str | None:
    kind = _field(model, "peft_type")
    return kind.value if kind else None


def _field(model: Any, name: str) -> Any:
    """Returns a field of the active adapter's config, or None if there is no such field."""
    return getattr(getattr(model, "active_peft_config", None), name, None)
