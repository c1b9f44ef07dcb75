"""Turns prompts into token ids, by category."""

import copy
import re
import sys
import zlib
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer

from adapterbench.answers.picking import TAG
from adapterbench.data.conversations import as_plain_text
from adapterbench.data.prompts import (
    LENGTH_CATEGORIES,
    TOOLS,
    Conversation,
    Example,
    Turn,
    length_category,
)
from adapterbench.engines.transformers.tasks.pretrained import Checkpoint
from adapterbench.errors import QUOTING, InputError, first_line
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.files import label
from adapterbench.schema.events import Note, Report
from adapterbench.schema.generation import Prompt

Item = TypeVar("Item")
# Where prompt_tokens is set, this many prompts of that length are made.
_PROMPTS_OF_A_LENGTH = 3


class _RefusedPrompt(InputError):
    """The chat template raises for one prompt. It may well take the others."""


@dataclass(frozen=True)
class Encoded:
    text: str
    ids: list[int]


def batch_led_by(items: Sequence[Item], index: int, size: int) -> list[Item]:
    """Returns `size` items from `index` on, and starts again from the first when they run out.

    So each input leads one batch, which the inputs after it fill.
    """
    return [items[(index + n) % len(items)] for n in range(size)]


@dataclass(frozen=True)
class Batch:
    """The model's inputs for one call, and the description of the prompt that leads them."""

    inputs: dict[str, Any]
    prompt: Prompt
    tokens: int
    """The number of tokens in all its prompts, without padding."""
    length: int
    """The length of a row, with padding."""


class Prompter:
    """Holds the tokenizer, and turns the experiment's prompts into token ids and batches."""

    def __init__(self, checkpoint: Checkpoint, vocabulary: int) -> None:
        self._checkpoint = checkpoint
        self._experiment = checkpoint.experiment
        self._vocabulary = vocabulary
        self.tokenizer = self._load_tokenizer(self._experiment.adapters)

    @property
    def stands_in(self) -> bool:
        """Whether each word or mark stands in for a token, since there is no tokenizer.

        Only random weights may come without one.
        """
        return self.tokenizer is None

    @property
    def longest(self) -> int:
        return int(getattr(self.tokenizer, "model_max_length", sys.maxsize))

    @cached_property
    def pad_id(self) -> int:
        pad = getattr(self.tokenizer, "pad_token_id", None)
        return int(pad) if pad is not None and pad < self._vocabulary else 0

    @cached_property
    def leading_special_tokens(self) -> list[int]:
        """The tokens that the tokenizer puts before every text, such as its start token."""
        one = self._tokenize("x", add_special_tokens=True)
        other = self._tokenize("7", add_special_tokens=True)
        return common_start(one, other)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Encodes a text. One that holds the start token itself does not get a second one."""
        ids = self._tokenize(text, add_special_tokens)
        leading = self.leading_special_tokens if add_special_tokens else []
        is_doubled = ids[: 2 * len(leading)] == 2 * leading
        return ids[len(leading) :] if is_doubled else ids

    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        if self.tokenizer is None:
            words = re.findall(r"\w+|\S", text)
            return [zlib.crc32(word.encode()) % self._vocabulary for word in words]
        ids = list(self.tokenizer(text, add_special_tokens=add_special_tokens)["input_ids"])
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
        """Returns the batches by category. `room` gives the most tokens of a category's prompt."""
        # A decoder goes on from each row's last token, which must therefore be the row's own.
        side = "right" if has_encoder else "left"
        found: dict[str, list[Batch]] = {}
        for warning in self.warnings():
            report(Note(warning))
        for category, prompts in self.by_category().items():
            rows = [self._cut(prompt.ids, room(category), has_encoder) for prompt in prompts]
            if self._experiment.settings.prompt_tokens and len(rows[0]) < len(prompts[0].ids):
                problem = f"the model's context has room for {len(rows[0])}, with the output and"
                raise self._experiment.error("prompt_tokens", f"{problem} any virtual tokens.")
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
                    Batch(inputs, described, tokens=sum(lengths), length=max(lengths))
                )
            cut = sum(1 for batch in found[category] if batch.prompt.cut_from_tokens)
            if cut:
                what = f'{cut} of {len(prompts)} "{category}" prompts were cut to {room(category)}'
                why = "to fit the context with the output and any virtual tokens"
                report(Note(f"{what} tokens, {why}."))
        return found

    def _cut(self, ids: list[int], room: int | None, has_encoder: bool) -> list[int]:
        """Cuts a prompt to `room` tokens, and keeps a closing special token for an encoder.

        An encoder expects its text to end in that token, wherever it is cut.
        """
        kept = ids[:room]
        if has_encoder and ids[-1] in getattr(self.tokenizer, "all_special_ids", ()):
            return [*kept[:-1], ids[-1]]
        return kept

    def padded(self, rows: Sequence[list[int]], side: str, device: Any) -> dict[str, Tensor]:
        def pad(lists: Sequence[list[int]], value: int) -> Tensor:
            tensors = [torch.tensor(row) for row in lists]
            return pad_sequence(
                tensors, batch_first=True, padding_value=value, padding_side=side
            ).to(device)

        masks = [[1] * len(row) for row in rows]
        return {"input_ids": pad(rows, self.pad_id), "attention_mask": pad(masks, 0)}

    def decode(self, ids: Iterable[int]) -> str:
        if self.tokenizer is None:
            return " ".join(f"<{number}>" for number in ids)
        return str(self.tokenizer.decode(list(ids)))

    def target(self, text: str) -> list[int]:
        """Encodes a text for the decoder of an encoder-decoder."""
        return list(self.tokenizer(text_target=text)["input_ids"])

    def continued(self, example: Example) -> tuple[list[int], list[int]]:
        """Encodes prompt and answer as one text, and splits that where the prompt's tokens end."""
        prompt, answer = example.prompt, example.answer
        alone = self.encode_prompt(prompt).ids
        if not answer:
            return alone, []
        if isinstance(prompt, str) and not self.is_chat(prompt):
            whole = self.encode(prompt + as_plain_text(answer))
        else:
            whole = self._chat(prompt, answer).ids
        shared = len(common_start(alone, whole))
        return whole[:shared], whole[shared:]

    def reads_alike(self, adapter: AdapterSpec) -> bool:
        """Says whether the adapter's own tokenizer gives the data the same tokens as this one."""
        other = copy.copy(self)
        other.tokenizer = self._load_tokenizer([adapter])
        if other.stands_in:
            return self.stands_in
        try:
            return other._all_tokens() == self._all_tokens()
        except InputError:
            # The base's tokenizer may lack the chat template that only another adapter saved.
            return adapter.tokenizer_folder is None

    def _all_tokens(self) -> list[object]:
        prompts = [prompt.ids for group in self.by_category().values() for prompt in group]
        answered: list[object] = []
        for example in self._experiment.examples:
            try:
                answered.append(self.continued(example))
            except _RefusedPrompt:
                answered.append(None)
        return [prompts, *answered]

    def _of_length(self, length: int) -> list[Encoded]:
        """Returns a few prompts of exactly `length` tokens.

        Each is a stretch of the prompts' text, joined end to end and repeated as needed, between
        the tokens that frame every prompt.
        """
        # What two unlike prompts share at either end is special tokens and the chat template.
        one = self.encode_prompt("x").ids
        other = self.encode_prompt("7").ids
        head = common_start(one, other)
        tail = common_start(one[::-1], other[::-1])[::-1]
        room = length - len(head) - len(tail)
        if room < 1:
            problem = f"special tokens and any chat template take {length - room}. Use more."
            raise self._experiment.error("prompt_tokens", problem)
        texts = (
            prompt if isinstance(prompt, str) else " ".join(turn["content"] for turn in prompt)
            for group in self._experiment.prompts.values()
            for prompt in group
        )
        words = self.encode("\n\n".join(texts), add_special_tokens=False)
        starts = dict.fromkeys(
            n * len(words) // _PROMPTS_OF_A_LENGTH for n in range(_PROMPTS_OF_A_LENGTH)
        )
        rows = ([*head, *batch_led_by(words, start, room), *tail] for start in starts)
        return [Encoded(self.decode(row), row) for row in rows]

    def by_category(self) -> dict[str, list[Encoded]]:
        """Returns the encoded prompts by category. A data set without categories goes by length."""
        if length := self._experiment.settings.prompt_tokens:
            return {length_category(length): self._of_length(length)}
        groups, _ = self._accepted_prompts()
        dataset = self._experiment.settings.dataset
        if not dataset or dataset.category_column:
            return groups
        by_length: dict[str, list[Encoded]] = {name: [] for name in LENGTH_CATEGORIES}
        for group in groups.values():
            for prompt in group:
                rank = bisect_left(dataset.length_limits, len(prompt.ids))
                by_length[LENGTH_CATEGORIES[rank]].append(prompt)
        return {name: group for name, group in by_length.items() if group}

    def _accepted_prompts(self) -> tuple[dict[str, list[Encoded]], list[InputError]]:
        """Returns the encoded prompts by category, and the errors for rows that were refused.

        One odd row of a data set costs only itself. If all are refused, this raises.
        """
        groups: dict[str, list[Encoded]] = {}
        refusals: list[InputError] = []
        for category, prompts in self._experiment.prompts.items():
            for prompt in prompts:
                try:
                    encoded = self.encode_prompt(prompt)
                except _RefusedPrompt as error:
                    refusals.append(error)
                else:
                    groups.setdefault(category, []).append(encoded)
        if refusals and not (groups and self._experiment.settings.dataset):
            raise refusals[0]
        return groups, refusals

    def warnings(self) -> Iterator[str]:
        """Yields warnings for prompts that are left out, and for options that are not read."""
        experiment = self._experiment
        if not experiment.settings.prompt_tokens and (refusals := self._accepted_prompts()[1]):
            yield f"The timing leaves out {len(refusals)} of its prompts: {refusals[0]}"
        prompts = (prompt for group in experiment.prompts.values() for prompt in group)
        is_used = any(map(self.is_chat, prompts))
        template = str(getattr(self.tokenizer, "chat_template", ""))
        if experiment.scores_answers and not is_used and self._may_lack_the_template():
            yield (
                "The rows are asked as plain text, although the model has a chat template. Set "
                "chat_template to true if the adapter was trained on chats, and else to false."
            )
        for name in experiment.settings.chat_template_kwargs:
            key = f"chat_template_kwargs.{name}"
            if not is_used:
                yield str(
                    experiment.error(key, "has no effect without chat_template or chat data.")
                )
            elif not re.search(rf"\b{re.escape(name)}\b", template):
                yield str(
                    experiment.error(key, "has no effect, since the template never reads it.")
                )

    def _may_lack_the_template(self) -> bool:
        """Says whether a chat model gets bare text, and the user has not said that it should."""
        experiment = self._experiment
        was_said = experiment.was_given("chat_template")
        if was_said or not getattr(self.tokenizer, "chat_template", None):
            return False
        is_formatted_by_hand = TAG.search(str(experiment.examples[0].prompt)) is not None
        return experiment.settings.task == "text-generation" and not is_formatted_by_hand

    def is_chat(self, prompt: str | Conversation) -> bool:
        return self._experiment.settings.chat_template or not isinstance(prompt, str)

    def encode_prompt(self, prompt: str | Conversation) -> Encoded:
        if isinstance(prompt, str) and not self.is_chat(prompt):
            return Encoded(prompt, self.encode(prompt))
        return self._chat(prompt)

    def _chat(self, prompt: str | Conversation, answer: str | Turn | None = None) -> Encoded:
        """Encodes a prompt, and its answer if one is given, through the chat template."""
        is_text = isinstance(prompt, str)
        key = "chat_template" if is_text else "dataset"
        messages, tools = messages_and_tools(prompt)
        if isinstance(answer, str):
            answer = {"role": "assistant", "content": answer}
        if answer:
            messages = [*messages, answer]
        if not getattr(self.tokenizer, "chat_template", None):
            if self._experiment.trains and not is_text:
                # A step costs the same whatever its text, and trainers often add a template.
                text = "".join(f"{turn['role']}: {as_plain_text(turn)}\n" for turn in messages)
                return Encoded(text, self.encode(text))
            way_out = "turn chat_template off" if is_text else "a column of plain text"
            raise self._experiment.error(
                key,
                f"{self._experiment.settings.model_id} has no chat template. Choose an instruct "
                f"model, or {way_out}.",
            )
        try:
            text = self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                tokenize=False,
                add_generation_prompt=not answer,
                **self._experiment.settings.chat_template_kwargs,
            )
        except Exception as error:
            problem = f"the chat template refuses a prompt.{QUOTING}{first_line(error)}"
            raise _RefusedPrompt(self._experiment.error(key, problem)) from error
        # The template writes the special tokens itself.
        return Encoded(text, self.encode(text, add_special_tokens=False))

    def _load_tokenizer(self, adapters: Sequence[AdapterSpec]) -> Any:
        """Returns the first working tokenizer that an adapter saved, or else the base's.

        Returns None for random weights that come without a working one.
        """
        for folder in filter(None, (spec.tokenizer_folder for spec in adapters)):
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


def messages_and_tools(prompt: str | Conversation) -> tuple[Conversation, Any]:
    """Returns a prompt as a chat template takes it: its turns, and the tools that it offers."""
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}], None
    messages = [{key: value for key, value in turn.items() if key != TOOLS} for turn in prompt]
    return messages, prompt[0].get(TOOLS)


def common_start(one: list[int], other: list[int]) -> list[int]:
    """Returns the tokens that both lists start with."""
    return [a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]
