"""Reads the experiments of PEFT's comparison of methods, which say how each adapter is trained."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from adapterbench.errors import InputError
from adapterbench.experiment.adapter import NOT_OF_THE_ADAPTER
from adapterbench.experiment.jsonfile import label, read_object
from adapterbench.experiment.layers import Layer, merge_layers
from adapterbench.experiment.paths import TRAINING_DEFAULTS, is_method_comparison, require_inside
from adapterbench.experiment.suite import ADAPTER_FILE, PARAMS_FILE, suite_root
from adapterbench.experiment.weight_files import weight_files

TRAINING_FILE = "training_params.json"
_AS_OURS = ("model_id", "dtype", "attn_implementation", "autocast_adapter_dtype")


def training_layers(folder: Path, root: Path) -> list[Layer]:
    """What the training parameters say of the base. Their other keys do not bear on inference."""
    layers = []
    for file in (root / TRAINING_DEFAULTS, folder / TRAINING_FILE):
        if is_method_comparison(root) and os.path.lexists(file):
            require_inside(file, [root, folder], label(file))
            values = {key: value for key, value in read_object(file).items() if key in _AS_OURS}
            if values.get("attn_implementation", "") is None:
                values["attn_implementation"] = "auto"
            if (dtype := values.get("dtype")) is not None:
                values |= {"use_4bit": dtype == "int4", "use_8bit": dtype == "int8"}
            if dtype in ("int4", "int8"):
                # As they load it, with the defaults of bitsandbytes.
                values |= {"dtype": "auto", "bnb_4bit_quant_type": "fp4"}
            layers.append(Layer(label(file), values, file.parent))
    return layers


def twins(folders: Sequence[Path]) -> list[list[Path]]:
    """Groups of folders that differ only in how they are trained."""
    groups: dict[object, list[Path]] = {}
    for folder in folders:
        groups.setdefault(_at_inference(folder) or folder, []).append(folder)
    return list(groups.values())


def _at_inference(folder: Path) -> str | None:
    root = suite_root(folder)
    if not is_method_comparison(root) or (folder / PARAMS_FILE).exists() or weight_files(folder):
        return None
    try:
        require_inside(folder / ADAPTER_FILE, [root, folder], label(folder))
        config, layers = read_object(folder / ADAPTER_FILE), training_layers(folder, root)
    except InputError:
        # Loading it says what is wrong.
        return None
    kept = (key for key in config if key not in NOT_OF_THE_ADAPTER and "dropout" not in key)
    fields = {key: config[key] for key in kept if config[key] is not None}
    if isinstance(targets := fields.get("target_modules"), list):
        fields["target_modules"] = sorted(map(str, targets))
    return json.dumps([str(root), fields, merge_layers(layers)], sort_keys=True)
