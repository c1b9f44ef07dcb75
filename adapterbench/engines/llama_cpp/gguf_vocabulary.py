"""Writes a tokenizer and its chat template into a GGUF file."""

import json
import re
from typing import Any

import gguf

# llama.cpp knows by name how text is split before the merges. They differ in how they cut digits.
_SPLITTERS = {"{1,3}": "llama-bpe", "{N}|": "qwen2", '"Digits"': "smollm"}


def add_vocabulary(writer: Any, tokenizer: Any, size: int) -> None:
    known = {
        number: token for token, number in (tokenizer.get_vocab() if tokenizer else {}).items()
    }
    special = set(tokenizer.added_tokens_decoder if tokenizer else ())
    tokens = [known.get(number, f"<{number}>") for number in range(size)]
    kinds = gguf.TokenType

    def kind(number: int) -> int:
        if re.fullmatch(r"<0x[0-9A-F]{2}>", tokens[number]):
            return int(kinds.BYTE)
        return int(kinds.CONTROL if number in special else kinds.NORMAL)

    writer.add_token_list(tokens)
    writer.add_token_types(list(map(kind, range(size))))
    # This letter stands for a space in a byte-level vocabulary.
    if "\u0120" in tokens:
        described = json.loads(tokenizer.backend_tokenizer.to_str())
        merges, splitter = described["model"]["merges"], json.dumps(described["pre_tokenizer"])
        names = (name for mark, name in _SPLITTERS.items() if mark in splitter)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(next(names, "gpt-2"))
        # llama.cpp refuses a file with no merges.
        writer.add_token_merges([" ".join(pair) for pair in merges] or ["<no> <merges>"])
    else:
        writer.add_tokenizer_model("llama")
        # SentencePiece lists its pieces in the order in which they merge.
        writer.add_token_scores([-float(number) for number in range(size)])
    if tokenizer:
        writer.add_add_bos_token(tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id])
    if isinstance(template := getattr(tokenizer, "chat_template", None), str):
        writer.add_chat_template(template)
    for role in ("bos", "eos"):
        if (number := getattr(tokenizer, f"{role}_token_id", None)) is not None:
            getattr(writer, f"add_{role}_token_id")(number)
