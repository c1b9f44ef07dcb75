"""Reads the experiments of PEFT's comparison of methods, which say how each adapter is trained."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from adapterbench.errors import InputError
from adapterbench.experiment.adapter import NOT_OF_THE_ADAPTER
from adapterbench.experiment.paths import TRAINING_DEFAULTS, is_method_comparison, require_inside
from adapterbench.experiment.suite import ADAPTER_FILE, PARAMS_FILE, suite_root
from adapterbench.experiment.weight_files import weight_files
from adapterbench.files import label
from adapterbench.jsonfile import read_object
from adapterbench.settings.layers import Layer, merge_layers

TRAINING_FILE = "training_params.json"
_SHARED_KEYS = ("model_id", "dtype", "attn_implementation", "autocast_adapter_dtype")


def training_layers(folder: Path, root: Path) -> list[Layer]:
    """Returns the base's settings, as the files of training parameters give them.

    Their other keys do not bear on inference.
    """
    layers = []
    for file in (root / TRAINING_DEFAULTS, folder / TRAINING_FILE):
        if is_method_comparison(root) and os.path.lexists(file):
            require_inside(file, [root, folder], label(file))
            values = {key: value for key, value in read_object(file).items() if key in _SHARED_KEYS}
            if values.get("attn_implementation", "") is None:
                values["attn_implementation"] = "auto"
            dtype = values.get("dtype")
            if dtype is not None:
                values |= {"use_4bit": dtype == "int4", "use_8bit": dtype == "int8"}
            if dtype in ("int4", "int8"):
                # PEFT's comparison loads the base with the defaults of bitsandbytes.
                values |= {"dtype": "auto", "bnb_4bit_quant_type": "fp4"}
            layers.append(Layer(label(file), values, file.parent))
    return layers


def twins(folders: Sequence[Path]) -> list[list[Path]]:
    """Groups the folders that differ only in how they are trained."""
    groups: dict[object, list[Path]] = {}
    for folder in folders:
        groups.setdefault(_inference_key(folder) or folder, []).append(folder)
    return list(groups.values())


def _inference_key(folder: Path) -> str | None:
    """Returns a key that is equal for folders that do the same work at inference.

    It is None for a folder that cannot be grouped.
    """
    root = suite_root(folder)
    if not is_method_comparison(root) or (folder / PARAMS_FILE).exists() or weight_files(folder):
        return None
    try:
        require_inside(folder / ADAPTER_FILE, [root, folder], label(folder))
        config = read_object(folder / ADAPTER_FILE)
        layers = training_layers(folder, root)
    except InputError:
        # The error is reported when the experiment is loaded.
        return None
    kept = (key for key in config if key not in NOT_OF_THE_ADAPTER and "dropout" not in key)
    fields = {key: config[key] for key in kept if config[key] is not None}
    targets = fields.get("target_modules")
    if isinstance(targets, list):
        fields["target_modules"] = sorted(map(str, targets))
    return json.dumps([str(root), fields, merge_layers(layers)], sort_keys=True)
