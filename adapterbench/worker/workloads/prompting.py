"""Turns prompts into token ids, by category."""

import re
import sys
import zlib
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer

from adapterbench.errors import InputError, first_line
from adapterbench.experiment.jsonfile import label
from adapterbench.experiment.prompts import LENGTH_CATEGORIES, Conversation
from adapterbench.schema.generation import Prompt
from adapterbench.schema.messages import Note, Report
from adapterbench.worker.workloads.pretrained import Checkpoint

Item = TypeVar("Item")


@dataclass(frozen=True)
class Encoded:
    text: str
    ids: list[int]


def batch_led_by(items: Sequence[Item], index: int, size: int) -> list[Item]:
    """Each input leads one batch, which the inputs after it fill."""
    return [items[(index + n) % len(items)] for n in range(size)]


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Any]
    prompt: Prompt
    tokens: int
    """Of all its prompts, without padding."""
    length: int
    """With padding."""


class Prompter:
    def __init__(self, checkpoint: Checkpoint, vocabulary: int) -> None:
        self._checkpoint, self._experiment = checkpoint, checkpoint.experiment
        self._vocabulary = vocabulary
        self._tokenizer = self._load_tokenizer()

    @property
    def stands_in(self) -> bool:
        """Random weights may come with no tokenizer. Each word or mark is then one token."""
        return self._tokenizer is None

    @property
    def longest(self) -> int:
        return int(getattr(self._tokenizer, "model_max_length", sys.maxsize))

    @property
    def pad_id(self) -> int:
        pad = getattr(self._tokenizer, "pad_token_id", None)
        return int(pad) if pad is not None and pad < self._vocabulary else 0

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if self._tokenizer is None:
            words = re.findall(r"\w+|\S", text)
            return [zlib.crc32(word.encode()) % self._vocabulary for word in words]
        ids = list(self._tokenizer(text, add_special_tokens=add_special_tokens)["input_ids"])
        if not ids or max(ids) >= self._vocabulary:
            problem = f"a token beyond its vocabulary of {self._vocabulary}" if ids else "no tokens"
            raise self._checkpoint.error(
                f"has a tokenizer that gives {problem} for a prompt. Save its own with it."
            )
        return ids

    def batches(
        self,
        size: int,
        room: Callable[[str], int | None],
        has_encoder: bool,
        device: Any,
        report: Report,
    ) -> dict[str, list[Batch]]:
        """By category. `room` says how many tokens a category's prompts may have."""
        # A decoder goes on from each row's last token, which must therefore be the row's own.
        side, found = "right" if has_encoder else "left", dict[str, list[Batch]]()
        for category, prompts in self.by_category().items():
            rows = [self._cut(prompt.ids, room(category), has_encoder) for prompt in prompts]
            for index, prompt in enumerate(prompts):
                batch = batch_led_by(rows, index, size)
                lengths = list(map(len, batch))
                described = Prompt(
                    prompt=prompt.text,
                    prompt_tokens=lengths[0],
                    cut_from_tokens=len(prompt.ids) if lengths[0] < len(prompt.ids) else None,
                    padded_tokens=max(lengths) if size > 1 else None,
                )
                inputs = self.padded(batch, side, device)
                found.setdefault(category, []).append(
                    Batch(inputs, described, sum(lengths), max(lengths))
                )
            if cut := sum(bool(batch.prompt.cut_from_tokens) for batch in found[category]):
                what = f'{cut} of {len(prompts)} "{category}" prompts were cut to {room(category)}'
                why = "to fit the context with the output and any virtual tokens"
                report(Note(f"{what} tokens, {why}."))
        return found

    def _cut(self, ids: list[int], room: int | None, has_encoder: bool) -> list[int]:
        """An encoder expects its text to end in a special token, wherever it is cut."""
        closed = has_encoder and ids[-1] in getattr(self._tokenizer, "all_special_ids", ())
        return [*ids[:room][:-1], ids[-1]] if closed else ids[:room]

    def padded(self, rows: Sequence[list[int]], side: str, device: Any) -> dict[str, Tensor]:
        def pad(lists: Sequence[list[int]], value: int) -> Tensor:
            tensors = [torch.tensor(row) for row in lists]
            return pad_sequence(tensors, True, value, padding_side=side).to(device)

        masks = [[1] * len(row) for row in rows]
        return {"input_ids": pad(rows, self.pad_id), "attention_mask": pad(masks, 0)}

    def decode(self, ids: Iterable[int]) -> str:
        if self._tokenizer is None:
            return " ".join(f"<{number}>" for number in ids)
        return str(self._tokenizer.decode(list(ids)))

    def by_category(self) -> dict[str, list[Encoded]]:
        groups = {
            category: [self._encode_prompt(prompt) for prompt in prompts]
            for category, prompts in self._experiment.prompts.items()
        }
        dataset = self._experiment.settings.dataset
        if not dataset or dataset.category_column:
            return groups
        by_length: dict[str, list[Encoded]] = {name: [] for name in LENGTH_CATEGORIES}
        for prompt in (prompt for group in groups.values() for prompt in group):
            rank = bisect_left(dataset.length_limits, len(prompt.ids))
            by_length[LENGTH_CATEGORIES[rank]].append(prompt)
        return {name: group for name, group in by_length.items() if group}

    def _encode_prompt(self, prompt: str | Conversation) -> Encoded:
        is_text = isinstance(prompt, str)
        if isinstance(prompt, str) and not self._experiment.settings.chat_template:
            return Encoded(prompt, self.encode(prompt))
        key = "chat_template" if is_text else "dataset"
        if not getattr(self._tokenizer, "chat_template", None):
            way_out = "turn chat_template off" if is_text else "a column of plain text"
            raise self._experiment.error(
                key,
                f"{self._experiment.settings.model_id} has no chat template. Choose an instruct "
                f"model, or {way_out}.",
            )
        messages = [{"role": "user", "content": prompt}] if is_text else prompt
        try:
            text = self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
        except Exception as error:
            problem = f"the chat template refuses a prompt: {first_line(error)}"
            raise self._experiment.error(key, problem) from error
        # The template writes the special tokens itself.
        return Encoded(text, self.encode(text, add_special_tokens=False))

    def _load_tokenizer(self) -> Any:
        for folder in filter(None, (spec.tokenizer_folder for spec in self._experiment.adapters)):
            try:
                saved = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            except Exception as error:
                raise InputError(
                    f"{label(folder)}: its tokenizer cannot be loaded: {first_line(error)} Remove "
                    "tokenizer_config.json to use the base's."
                ) from error
            if saved("a", add_special_tokens=False)["input_ids"]:
                return saved
        if not self._experiment.settings.untrained:
            return self._checkpoint.load(AutoTokenizer)
        try:
            tokenizer = self._checkpoint.load(AutoTokenizer)
        except InputError:
            return None
        return tokenizer if tokenizer("a", add_special_tokens=False)["input_ids"] else None
