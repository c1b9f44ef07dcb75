"""Tells the files of weights in a folder apart, without loading any."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, deserialize, safe_open

WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
"""The names under which PEFT saves an adapter's weights."""
DIFFUSERS_FILES = ("pytorch_lora_weights.safetensors", "pytorch_lora_weights.bin")
SAFETENSORS = ".safetensors"
_WEIGHTS = re.compile(r"[^.].*\.(safetensors.*|bin|pth?|ckpt|gguf|npz|h5|msgpack|onnx)", re.I)
_TRAINING_STATE = re.compile(
    r"training_args|optimizer|scheduler|scaler|sampler|rng_state|random_states|custom_checkpoint"
)
_PIPELINE_TENSOR = re.compile(
    r"^(unet|transformer|text_encoder\w*|diffusion_model)\.|^(lora_(unet|te\d?|transformer)|lycoris)_"
    r"|\.processor\.|(double|single)_blocks\."
)


def weight_files(folder: Path) -> list[Path]:
    """Returns a folder's weight files, from any library. A trainer's own state is left out."""
    named = (file for file in folder.glob("*") if _WEIGHTS.fullmatch(file.name))
    return sorted(f for f in named if not (f.is_dir() or _TRAINING_STATE.match(f.name)))


def tensor_names(file: Path | None) -> list[str]:
    """Returns the names of the tensors in a valid safetensors file.

    For any other file the list is empty, and the worker says what is wrong with it.
    """
    if file and file.is_file():
        with suppress(OSError, SafetensorError), safe_open(file, "numpy") as opened:
            return list(opened.keys())
    return []


def without_untrained_pairs(file: Path, names: Sequence[str]) -> list[str]:
    """Leaves out of `names` both matrices of each LoRA layer whose B is still all zeros."""
    tensors = deserialize(file.read_bytes())  # type: ignore[no-untyped-call]
    idle = {
        name.partition(".lora_B")[0]
        for name, tensor in tensors
        if ".lora_B" in name and not any(tensor["data"])
    }
    return [name for name in names if name.partition(".lora_")[0] not in idle]


def diffusion_loras(path: Path) -> list[Path]:
    """Returns the files that hold a LoRA as diffusers or kohya save it.

    `path` is a folder, or such a file itself.
    """
    if path.is_file():
        return [path] if path.suffix == SAFETENSORS or path.name in DIFFUSERS_FILES else []
    files = weight_files(path)
    usual = [path / name for name in DIFFUSERS_FILES if path / name in files]
    if usual:
        return [usual[0]]
    return [file for file in files if file.name not in WEIGHT_FILES and _is_diffusion_lora(file)]


def _is_diffusion_lora(file: Path) -> bool:
    names = (name for name in tensor_names(file) if re.search("lora|lokr_|hada_", name))
    return any(map(_PIPELINE_TENSOR.search, names))
