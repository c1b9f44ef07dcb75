"""Turns prompts into token ids, by category."""

import re
import sys
import zlib
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer

from adapterbench.errors import InputError, first_line
from adapterbench.experiment.jsonfile import label
from adapterbench.experiment.prompts import LENGTH_CATEGORIES, Conversation
from adapterbench.schema.messages import Note, Report
from adapterbench.schema.result import Prompt
from adapterbench.worker.workloads.pretrained import Checkpoint

Item = TypeVar("Item")


@dataclass(frozen=True)
class Encoded:
    text: str
    ids: list[int]


def batch_led_by(items: Sequence[Item], index: int, size: int) -> list[Item]:
    """Each input leads one batch, which the inputs after it fill."""
    return [items[(index + n) % len(items)] for n in range(size)]


def describe(prompt: Encoded, batch: Sequence[list[int]]) -> Prompt:
    return Prompt(
        prompt=prompt.text,
        prompt_tokens=len(batch[0]),
        cut_from_tokens=len(prompt.ids) if len(batch[0]) < len(prompt.ids) else None,
        padded_tokens=max(map(len, batch)) if len(batch) > 1 else None,
    )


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

    def fitted(
        self, category: str, prompts: list[Encoded], room: int | None, closed: bool, report: Report
    ) -> list[list[int]]:
        """An encoder expects its text to be `closed` by a special token, wherever it is cut."""
        rows = [prompt.ids[:room] for prompt in prompts]
        cut = [(r, p.ids[-1]) for r, p in zip(rows, prompts, strict=True) if len(r) < len(p.ids)]
        for row, last in cut:
            if closed and last in getattr(self._tokenizer, "all_special_ids", ()):
                row[-1] = last
        if cut:
            report(
                Note(
                    f'{len(cut)} of {len(prompts)} "{category}" prompts were cut to {room} tokens, '
                    "to fit the context with the output and any virtual tokens."
                )
            )
        return rows

    def padded(self, rows: Sequence[list[int]], side: str, device: Any) -> dict[str, Tensor]:
        def pad(own: Sequence[list[int]], value: int) -> Tensor:
            tensors = [torch.tensor(row) for row in own]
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
        adapter = self._experiment.adapter
        if adapter and (folder := adapter.tokenizer_folder):
            try:
                own = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            except Exception as error:
                raise InputError(
                    f"{label(folder)}: its tokenizer cannot be loaded: {first_line(error)} Remove "
                    "tokenizer_config.json to use the base's."
                ) from error
            if own("a", add_special_tokens=False)["input_ids"]:
                return own
        if not self._experiment.settings.untrained:
            return self._checkpoint.load(AutoTokenizer)
        try:
            tokenizer = self._checkpoint.load(AutoTokenizer)
        except InputError:
            return None
        return tokenizer if tokenizer("a", add_special_tokens=False)["input_ids"] else None
