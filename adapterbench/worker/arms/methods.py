"""All that some PEFT methods need beyond their config: task ids, experts and context tokens."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer

from adapterbench.errors import InputError
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.jsonfile import label
from adapterbench.worker.arms.weights import read_weights

FRESH_EXPERTS = 2
CONTEXT = (
    "Question: What is the capital of Peru?\nAnswer: Lima\n\n"
    "Question: How many legs has a spider?\nAnswer: Eight\n\n"
)


def call_arguments(model: Any, input_ids: torch.Tensor, beams: int = 1) -> dict[str, Any]:
    """Methods that serve several tasks are asked for their first."""
    method = _method(model)
    if method not in ("POLY", "MULTITASK_PROMPT_TUNING"):
        return {}
    # `generate` repeats its arguments for each beam, but Poly takes these before it does.
    return {"task_ids": input_ids.new_zeros(len(input_ids) * (beams if method == "POLY" else 1))}


def virtual_tokens(model: Any) -> int:
    return _field(model, "num_virtual_tokens") or 0


def can_merge(model: Any) -> bool:
    return hasattr(model, "merge_and_unload") and _method(model) != "XLORA"


def can_mix(model: Any) -> bool:
    """The other methods take `adapter_names` without a word, and run the active adapter."""
    return hasattr(model.base_model, "_enable_peft_forward_hooks") and _method(model) != "XLORA"


def caveat(model: Any) -> str | None:
    """Where PEFT does something other than what the config and the settings ask for."""
    if _method(model) == "XLORA":
        return "PEFT runs XLORA twice a step and without a cache. The overhead includes both."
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
def supplied(
    spec: AdapterSpec,
    base: Any,
    encode: Callable[[str], list[int]],
    copy_model: Callable[[Any], Any],
) -> Iterator[dict[str, Any]]:
    """Config fields that stand until the adapter is built. `base` is the copy that will take it."""
    method, config = spec.config["peft_type"], spec.config
    with ExitStack() as stack:
        # BOFT leaves CXX=gcc behind when its CUDA kernel does not build, which breaks compiling.
        stack.enter_context(patch.dict(os.environ))
        if method == "CPT" and not config.get("cpt_token_ids"):
            ids = encode(CONTEXT)
            count = config.get("num_virtual_tokens") or len(ids)
            yield {"cpt_token_ids": [ids[i % len(ids)] for i in range(count)]}
        elif method == "XLORA":
            folders = [_trained_expert(expert) for expert in spec.experts]
            if not folders:
                scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                folders = [_fresh_expert(copy_model(base), scratch)] * FRESH_EXPERTS
            base.config.use_cache = False
            yield {
                "adapters": {str(index): str(folder) for index, folder in enumerate(folders)},
                "hidden_size": base.config.get_text_config().hidden_size,
            }
        else:
            yield {}


def _blind_to_quantization(layer: Any) -> bool:
    inner = getattr(layer, "base_layer", None) if isinstance(layer, BaseTunerLayer) else None
    aware = type(layer).__module__.endswith(".bnb") or vars(layer).get("quantization_backend")
    return type(inner).__module__.startswith("bitsandbytes") and not aware


def _trained_expert(expert: AdapterSpec) -> Path:
    assert expert.weights
    # PEFT would loop for ever over any other key.
    if odd := [key for key in read_weights(expert) if not key.startswith("base_model.model.")]:
        raise InputError(
            f"{label(expert.weights)}: {odd[0]} is no tensor of a plain LoRA. Name the experts "
            "that the X-LoRA was built from."
        )
    return expert.weights.parent


def _fresh_expert(base: Any, folder: Path) -> Path:
    get_peft_model(base, LoraConfig(r=8)).save_pretrained(str(folder), save_embedding_layers=False)
    return folder


def _method(model: Any) -> str | None:
    kind = _field(model, "peft_type")
    return kind.value if kind else None


def _field(model: Any, name: str) -> Any:
    return getattr(getattr(model, "active_peft_config", None), name, None)
