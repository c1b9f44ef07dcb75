"""Tells the files of weights in a folder apart, without loading any."""

import re
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
DIFFUSERS_FILES = ("pytorch_lora_weights.safetensors", "pytorch_lora_weights.bin")
SAFETENSORS = ".safetensors"
_WEIGHTS = re.compile(r"[^.].*\.(safetensors.*|bin|pth?|ckpt|gguf|npz|h5|msgpack|onnx)", re.I)
_TRAINING_STATE = re.compile(
    r"training_args|optimizer|scheduler|scaler|sampler|rng_state|random_states|custom_checkpoint"
)
_OF_A_PIPELINE = re.compile(
    r"^(unet|transformer|text_encoder\w*|diffusion_model)\.|^(lora_(unet|te\d?|transformer)|lycoris)_"
    r"|\.processor\.|(double|single)_blocks\."
)


def weight_files(folder: Path) -> list[Path]:
    """Whichever library wrote them. A trainer's own state is left out."""
    named = (file for file in folder.glob("*") if _WEIGHTS.fullmatch(file.name))
    return sorted(f for f in named if not (f.is_dir() or _TRAINING_STATE.match(f.name)))


def tensor_names(file: Path | None) -> list[str]:
    """Empty unless it is a sound safetensors file. The worker says what is wrong with another."""
    if file and file.is_file():
        with suppress(OSError, SafetensorError), safe_open(file, "numpy") as opened:
            return list(opened.keys())
    return []


def diffusion_loras(path: Path) -> list[Path]:
    """The files in a folder, or the file itself, that hold a LoRA as diffusers or kohya save it."""
    if path.is_file():
        return [path] if path.suffix == SAFETENSORS or path.name in DIFFUSERS_FILES else []
    files = weight_files(path)
    usual = [path / name for name in DIFFUSERS_FILES if path / name in files]
    return usual[:1] or [f for f in files if f.name not in WEIGHT_FILES and _is_diffusion_lora(f)]


def _is_diffusion_lora(file: Path) -> bool:
    names = (name for name in tensor_names(file) if re.search("lora|lokr_|hada_", name))
    return any(map(_OF_A_PIPELINE.search, names))
