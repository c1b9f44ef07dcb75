"""Writes a tokenizer, its chat template and its end tokens into a GGUF file."""

import json
import re
import tempfile
from collections.abc import Sequence
from typing import Any

import gguf
from tokenizers import Regex, pre_tokenizers

TRIAL_TEXT = (
    "def parseJSON(URLPath):\n    if x >= 1234567:\n\t\treturn 'it's'  # DON'T;/\n\n"
    "        naïve café, 3.14159 (a+b)... 你好 42nd   \nend"
)
"""A text on which tokenizers differ: indented code, digits, mixed case and other scripts."""

# A pre-tokenizer cuts a text into words before any merge. llama.cpp has a fixed list of them, each
# with a name. These are the patterns of those that the converted architectures use.
_SUFFIXES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_MARKS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_PATTERNS = {
    "llama-bpe": rf"{_SUFFIXES}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_MARKS}[\r\n]*|{_SPACES}",
    "qwen2": rf"{_SUFFIXES}|{_LEAD}\p{{L}}+|\p{{N}}|{_MARKS}[\r\n]*|{_SPACES}",
    "tekken": (
        rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_MARKS}[\r\n/]*|{_SPACES}"
    ),
}
# These letters stand for a space in a byte-level vocabulary, and in SentencePiece.
_BYTE_LEVEL_SPACE = "\u0120"
_SENTENCEPIECE_SPACE = "\u2581"


def add_vocabulary(writer: Any, tokenizer: Any, size: int, ends: Sequence[int] = ()) -> None:
    """Writes the tokenizer. `ends` are the tokens at which the server must stop."""
    vocabulary = tokenizer.get_vocab() if tokenizer else {}
    known = {number: token for token, number in vocabulary.items()}
    tokens = [known.get(number, f"<{number}>") for number in range(size)]
    added = tokenizer.added_tokens_decoder if tokenizer else {}
    writer.add_token_list(tokens)
    writer.add_token_types([_type_of(token, added.get(n)) for n, token in enumerate(tokens)])
    if tokenizer is None:
        writer.add_tokenizer_model("llama")
        return
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        special = gguf.SpecialVocab(folder, load_merges=True, n_vocab=size)
    if _BYTE_LEVEL_SPACE in vocabulary:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer_of(tokenizer) or "gpt-2")
        # llama.cpp refuses a file with no merges.
        special.merges = special.merges or ["<no> <merges>"]
    else:
        writer.add_tokenizer_model("llama")
        writer.add_token_scores(_scores_of(tokens, special.merges))
        writer.add_add_space_prefix(_puts_a_space_first(tokenizer))
        special.merges, special.load_merges = [], False
    # What the tokenizer does is surer than what its files say.
    framed = tokenizer("a")["input_ids"]
    special.add_special_token["bos"] = framed[:1] == [tokenizer.bos_token_id]
    special.add_special_token["eos"] = framed[-1:] == [tokenizer.eos_token_id]
    for role in ("bos", "eos"):
        if (number := getattr(tokenizer, f"{role}_token_id")) is not None:
            special.special_token_ids[role] = number
    further = [token for token in ends if token != tokenizer.eos_token_id]
    special.special_token_ids |= dict(zip(("eot", "eom"), further, strict=False))
    special.add_to_gguf(writer, quiet=True)


def why_not_written(tokenizer: Any) -> str | None:
    """Returns why llama.cpp would cut text into other words than this tokenizer, if it would."""
    if _BYTE_LEVEL_SPACE in tokenizer.get_vocab() and not _pre_tokenizer_of(tokenizer):
        return "its tokenizer cuts text into words by a rule that is not known here"
    return None


def _type_of(token: str, added: Any) -> int:
    """Returns a token's type. llama.cpp leaves a control token out of the text that it serves."""
    if re.fullmatch(r"<0x[0-9A-F]{2}>", token):
        return int(gguf.TokenType.BYTE)
    if added is None:
        return int(gguf.TokenType.NORMAL)
    return int(gguf.TokenType.CONTROL if added.special else gguf.TokenType.USER_DEFINED)


def _pre_tokenizer_of(tokenizer: Any) -> str | None:
    """Returns llama.cpp's name for the pre-tokenizer that cuts the trial text as this one does."""
    backend = tokenizer.backend_tokenizer
    if not json.loads(backend.to_str())["model"].get("merges"):
        # Every byte is then a token, wherever the text is cut.
        return "gpt-2"

    def cuts(pre_tokenizer: Any) -> list[tuple[int, int]]:
        return [span for _, span in pre_tokenizer.pre_tokenize_str(TRIAL_TEXT)]

    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False)
    candidates = {
        "gpt-2": byte_level,
        "smollm": pre_tokenizers.Sequence([pre_tokenizers.Digits(True), byte_level]),
        **{name: pre_tokenizers.Split(Regex(each), "isolated") for name, each in _PATTERNS.items()},
    }
    own = cuts(backend.pre_tokenizer) if backend.pre_tokenizer else None
    return next((name for name, each in candidates.items() if cuts(each) == own), None)


def _scores_of(tokens: Sequence[str], merges: Sequence[str]) -> list[float]:
    """Returns the scores by which llama.cpp makes the tokenizer's merges in their order.

    `gguf`'s own class for such a vocabulary gives every token the same score.
    """
    ranks: dict[str, int] = {}
    for rank, merge in enumerate(merges):
        ranks.setdefault(merge.replace(" ", ""), rank)
    return [-float(ranks.get(token, len(merges))) for token in tokens]


def _puts_a_space_first(tokenizer: Any) -> bool:
    """Says whether a space goes before each stretch of text. In a chat, one follows a tag."""
    tag = (tokenizer.eos_token or "") if tokenizer.chat_template else ""
    return _SENTENCEPIECE_SPACE in "".join(tokenizer.tokenize(f"{tag}a"))
