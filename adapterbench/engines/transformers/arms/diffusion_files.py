"""Turns a diffusion LoRA's single file into a PEFT adapter. diffusers' own loader reads it."""

import copy
import math
import re
from dataclasses import replace
from pathlib import Path
from statistics import mode
from typing import Any

from safetensors.torch import save_file
from torch import Tensor, nn

from adapterbench.engines.transformers.arms.base import Base
from adapterbench.engines.transformers.arms.limits import matching
from adapterbench.engines.transformers.arms.peft_config import recorded
from adapterbench.engines.transformers.arms.sharing import derive
from adapterbench.errors import InputError, first_line, is_out_of_memory
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.weight_files import WEIGHT_FILES
from adapterbench.files import label
from adapterbench.schema.events import Note, Report

OF_A_TEXT_ENCODER = re.compile(r"^(text_encoder|lora_te)")
_NAME = "default"  # PEFT's name for a model's only adapter.


def converted(
    spec: AdapterSpec, base: Base, pipeline: Any, denoiser: str, scratch: Path, report: Report
) -> AdapterSpec:
    """Returns the single-file LoRA as a PEFT adapter for `base.model`.

    That model is the denoiser, with any adapted text encoders as its children.
    """
    from peft import get_peft_model_state_dict
    from peft.tuners.tuners_utils import BaseTunerLayer

    assert spec.weights
    shapes = base.saved.of(spec)
    configs = []
    layers: dict[str, Any] = {}
    tensors: dict[str, Tensor] = {}
    for name, part in _loaded(spec.weights, pipeline).items():
        prefix = "" if name == denoiser else f"{name}."
        found = {
            key: layer for key, layer in part.named_modules() if isinstance(layer, BaseTunerLayer)
        }
        if found:
            layers |= {prefix + key: layer for key, layer in found.items()}
            configs.append(part.peft_config[_NAME])
            state = get_peft_model_state_dict(part, save_embedding_layers=False)
            tensors |= {f"base_model.model.{prefix}{key}": value for key, value in state.items()}
    if not layers:
        raise InputError(
            f"{label(spec.weights)}: diffusers finds no LoRA for this pipeline in it. Set model_id "
            "to the one that it was trained on."
        )
    held = sum(math.prod(shape) for shape in shapes.values() if len(shape) > 1)
    used = sum(tensor.numel() for tensor in tensors.values())
    if used < held:
        problem = f"diffusers uses only {used:,} of its {held:,} values on this pipeline"
        report(Note(f"{label(spec.weights)}: {problem}. Check that model_id is its base."))
    config = recorded(configs[0], spec, base.name) | _placement(layers, base.model)
    if config["peft_type"] == "LORA":
        config |= _ranks_and_scales(layers)
    # The file may not say what scale it was trained with, so a config beside it has the last word.
    config |= {key: value for key, value in spec.config.items() if value and key != "peft_type"}
    weights = scratch / WEIGHT_FILES[0] if base.device.has_values else None
    if weights:
        save_file(
            {key: value.cpu().contiguous().clone() for key, value in tensors.items()}, weights
        )
    return replace(spec, config=config, weights=weights, single_file=False)


def _loaded(file: Path, pipeline: Any) -> Any:
    """Returns copies of the pipeline's models, with the LoRA on them."""

    def load(copies: nn.ModuleDict) -> nn.ModuleDict:
        borrowed = copy.copy(pipeline)
        vars(borrowed).update(copies.items())
        borrowed.load_lora_weights(str(file.parent), weight_name=file.name, adapter_name=_NAME)
        return copies

    models = {n: part for n, part in pipeline.components.items() if isinstance(part, nn.Module)}
    try:
        return derive(nn.ModuleDict(models), load)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"{label(file)}: diffusers cannot load it into a {type(pipeline).__name__}: "
            f"{first_line(error).rstrip('.')}. Set model_id to the pipeline that it was trained on."
        ) from error


def _placement(layers: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """Returns the config fields that target exactly these layers.

    They hold short names where those pick the same modules, and else a regex of the whole names.
    """
    ends = sorted({re.sub(r".*\.(?!\d+$)", "", name) for name in layers})
    exact = set(matching(ends, dict(model.named_modules()))) == layers.keys()
    targets = ends if exact else "|".join(map(re.escape, layers))
    return {"target_modules": targets, "exclude_modules": None}


def _ranks_and_scales(layers: dict[str, Any]) -> dict[str, Any]:
    """Returns the config fields that give each layer its rank and its alpha.

    They are read from the layers, since each model of the pipeline has a config of its own.
    """
    ranks = {name: layer.r[_NAME] for name, layer in layers.items()}
    alphas = {name: layer.scaling[_NAME] * ranks[name] for name, layer in layers.items()}
    config: dict[str, Any] = {"use_rslora": False}
    for field, pattern_field, values in (
        ("r", "rank_pattern", ranks),
        ("lora_alpha", "alpha_pattern", alphas),
    ):
        usual = mode(values.values())
        config[field] = usual
        config[pattern_field] = {
            f"^{name}": value for name, value in values.items() if value != usual
        }
    return config
