"""The forms in which an adapter can be deployed, such as merged and then quantized to 4 bits.

Each is made by a transform: a function that the engine applies to an arm, and that is named here.
"""

import re
from typing import Literal, NamedTuple

Transform = Literal[
    "merged",
    "merged_in_place",
    "base_dtype",
    "dora_cached",
    "unquantized",
    "merged_unquantized",
    "merged_then_quantized",
    "merged_into_4bit",
    "merged_dequantized",
    "on_4bit",
    "cut_to_rank",
    "as_lora",
]
QUANTIZING = ("merged_then_quantized", "merged_into_4bit", "on_4bit")
"""The transforms that quantize weights."""


class Form(NamedTuple):
    transform: Transform
    arguments: tuple[int, ...] = ()


FORMS = {
    "merged-8bit": Form("merged_then_quantized", (8,)),
    "merged-4bit": Form("merged_then_quantized", (4,)),
    "adapter-on-4bit": Form("on_4bit"),
    "merged-into-4bit": Form("merged_into_4bit"),
    "merged-dequantized": Form("merged_dequantized"),
    "lora": Form("as_lora"),
}
"""The forms by their names in the setting `arms`. Plain "merged" is in `experiment/arms.py`."""
RANK = r"rank-([1-9]\d{0,5})"
"""The name of a form such as "rank-8", which is a LoRA cut to that rank."""


MEANINGS = {
    "adapter": "The adapter as it was trained, beside its own base.",
    "merged": "Merged into the unquantized base.",
    "merged-8bit": "Merged, and then quantized to 8 bits with bitsandbytes.",
    "merged-4bit": "Merged, and then quantized to 4 bits with bitsandbytes.",
    "adapter-on-4bit": "Unmerged, beside a base in 4 bits.",
    "merged-into-4bit": "What merge_and_unload() gives on a base in 4 bits.",
    "merged-dequantized": "Merged into the weights of its quantized base, once those are unpacked.",
    "rank-N": "A LoRA that is cut to a lower rank, by SVD.",
    "lora": "Another method that PEFT has converted to a LoRA of rank 32, for a server to load.",
    "gguf-q8_0": "Merged, and then stored for llama.cpp in 8 bits.",
    "gguf-q4_k_m": "Merged, and then stored for llama.cpp in about 4 bits.",
}
"""What each form of `ship` is, for the screen and the manual."""


def meaning_of(name: str) -> str:
    return MEANINGS.get("rank-N" if re.fullmatch(RANK, name) else name, "")


def form_named(name: str) -> Form | None:
    if rank := re.fullmatch(RANK, name):
        return Form("cut_to_rank", (int(rank[1]),))
    return FORMS.get(name)
