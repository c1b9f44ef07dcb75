"""Writes a Llama or a Qwen, and a LoRA for one, in llama.cpp's format, cached by content."""

import hashlib
import json
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from adapterbench.engines.llama_cpp.gguf_vocabulary import add_vocabulary
from adapterbench.errors import InputError, first_line
from adapterbench.files import cache_folder, label

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}
ROPE_TYPES = ("default", "llama3", "linear")
_TYPES = {"f16": gguf.GGMLQuantizationType.F16, "q8_0": gguf.GGMLQuantizationType.Q8_0}
_Q8_BLOCK = 32

LoraPairs = Mapping[str, tuple[Tensor, Tensor]]
"""A LoRA's matrices A and B by module, with the scale folded into B."""


def why_not_converted(config: Any) -> str | None:
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    if config.model_type not in ARCHITECTURES:
        return f"is a {config.model_type}, and only Llama and Qwen 2 or 3 are converted"
    is_llama = ARCHITECTURES[config.model_type] == gguf.MODEL_ARCH.LLAMA
    # Only a Llama's file can hold a factor for each frequency.
    if rope not in ROPE_TYPES or (rope == "llama3" and not is_llama):
        return f"has a rope_type, {rope}, that is not converted"
    return None


def require_readable(path: Path) -> None:
    """Checks that a GGUF file can be read, since a damaged one may kill llama-server silently."""
    try:
        gguf.GGUFReader(path)
    except (ValueError, IndexError, KeyError, OverflowError, MemoryError) as error:
        raise InputError(
            f"{label(path)}: is cut short or damaged ({first_line(error)}). Download or convert it "
            "again."
        ) from error


def base_file(identity: object, kind: str, load: Callable[[], Any], tokenizer: Any) -> Path:
    """Returns the base's GGUF file. Calls `load` only if none is cached for this `identity`."""
    path = _cache_path(json.dumps([identity, kind]).encode())
    if not _is_whole(path):
        write_model(path, load(), kind, tokenizer)
    return path


def write_model(
    path: Path, model: Any, kind: str, tokenizer: Any, ends: Sequence[int] = ()
) -> None:
    config = model.config
    names = _names(config)
    with _writing(path, config) as writer:
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind.upper()}"])
        _add_shape(writer, model)
        add_vocabulary(writer, tokenizer, config.vocab_size, ends)
        # A tied output layer is listed once, and llama.cpp then uses the embeddings.
        for name, weight in model.named_parameters():
            values = _in_rope_order(name, weight.detach().cpu().float(), config).numpy()
            if values.ndim <= 1:
                stored = gguf.GGMLQuantizationType.F32
            elif values.shape[-1] % _Q8_BLOCK == 0:
                stored = _TYPES[kind]
            else:
                stored = _TYPES["f16"]
            target = names.get_name(name, (".weight", ".bias"))
            writer.add_tensor(target, gguf.quantize(values, stored), raw_dtype=stored)


def lora_file(pairs: LoraPairs, config: Any) -> Path:
    """Returns the LoRA's GGUF file, and writes it if it is not cached."""
    names = _names(config)
    tensors = {}
    for module, (a, b) in pairs.items():
        prefix = f"{names.get_name(module)}.weight"
        tensors[f"{prefix}.lora_a"] = a.cpu().half().numpy()
        reordered = _in_rope_order(f"{module}.weight", b.cpu(), config)
        tensors[f"{prefix}.lora_b"] = reordered.half().numpy()
    parts = (
        f"{name}{values.shape}".encode() + values.tobytes() for name, values in tensors.items()
    )
    path = _cache_path(config.model_type.encode(), *parts)
    if not _is_whole(path):
        with _writing(path, config) as writer:
            writer.add_type(gguf.GGUFType.ADAPTER)
            writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
            # llama.cpp has one alpha for all layers. At zero it scales none.
            writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 0.0)
            for name, values in tensors.items():
                writer.add_tensor(name, values)
    return path


def _cache_path(*content: bytes) -> Path:
    """Returns a path in the cache that depends on `content` and on the converter's own source."""
    digest = hashlib.sha256()
    for source in sorted(Path(__file__).parent.glob("gguf_*.py")):
        digest.update(source.read_bytes())
    for part in content:
        digest.update(part)
    return cache_folder() / "gguf" / f"{digest.hexdigest()[:20]}.gguf"


@contextmanager
def _writing(path: Path, config: Any) -> Iterator[Any]:
    """Yields a GGUF writer. Its file appears at `path` only once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        writer = gguf.GGUFWriter(draft, gguf.MODEL_ARCH_NAMES[ARCHITECTURES[config.model_type]])
        yield writer
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        path.with_suffix(".size").write_text(str(draft.stat().st_size))
        draft.replace(path)


def _is_whole(path: Path) -> bool:
    """Returns whether the file has its recorded size. Copying the cache may have cut it short."""
    with suppress(OSError):
        return path.with_suffix(".size").read_text() == str(path.stat().st_size)
    return False


def _names(config: Any) -> Any:
    return gguf.get_tensor_name_map(ARCHITECTURES[config.model_type], config.num_hidden_layers)


def _in_rope_order(name: str, rows: Tensor, config: Any) -> Tensor:
    """Reorders the rows of a Llama's query or key projection for llama.cpp's rotary embedding.

    Within a head, transformers pairs each row of the first half with one of the second half, while
    llama.cpp pairs neighbouring rows. Other tensors are returned unchanged.
    """
    projection = re.search(r"\.([qk])_proj\.", name)
    if not projection or ARCHITECTURES[config.model_type] != gguf.MODEL_ARCH.LLAMA:
        return rows
    heads = config.num_attention_heads if projection[1] == "q" else config.num_key_value_heads
    return rows.reshape(heads, 2, -1, *rows.shape[1:]).transpose(1, 2).flatten(0, 2)


def _add_shape(writer: Any, model: Any) -> None:
    config = model.config
    frequencies = model.model.rotary_emb.inv_freq.cpu().float()
    head_dim = 2 * len(frequencies)
    theta = config.rope_parameters["rope_theta"]
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(head_dim)
    writer.add_rope_freq_base(theta)
    if config.rope_parameters["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(config.rope_parameters["factor"])
    elif config.rope_parameters["rope_type"] == "llama3":
        unscaled = theta ** -(torch.arange(0, head_dim, 2) / head_dim)
        writer.add_tensor("rope_freqs.weight", (unscaled / frequencies).numpy())
