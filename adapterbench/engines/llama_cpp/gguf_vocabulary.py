"""Writes a tokenizer and its chat template into a GGUF file."""

import json
import re
from typing import Any

import gguf

# llama.cpp knows pre-tokenizers, which split text before the merges, by name. They differ in how
# they cut digits, so each is recognised by that part of its description.
_PRE_TOKENIZERS = {"{1,3}": "llama-bpe", "{N}|": "qwen2", '"Digits"': "smollm"}


def add_vocabulary(writer: Any, tokenizer: Any, size: int) -> None:
    vocabulary = tokenizer.get_vocab() if tokenizer else {}
    known = {number: token for token, number in vocabulary.items()}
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
        merges = described["model"]["merges"]
        pre_tokenizer = json.dumps(described["pre_tokenizer"])
        names = (name for mark, name in _PRE_TOKENIZERS.items() if mark in pre_tokenizer)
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
    template = getattr(tokenizer, "chat_template", None)
    if isinstance(template, str):
        writer.add_chat_template(template)
    for role in ("bos", "eos"):
        number = getattr(tokenizer, f"{role}_token_id", None)
        if number is not None:
            getattr(writer, f"add_{role}_token_id")(number)
