"""Generates a model's answers as plain, greedy `generate()` would, but in batches."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import dropwhile
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, StoppingCriteriaList

from adapterbench.answers.marking import Marking
from adapterbench.answers.picking import reply_in
from adapterbench.answers.questions import Output, Question, RowProgress
from adapterbench.engines.transformers.arms import Arm, methods
from adapterbench.engines.transformers.tasks.generating import Generating
from adapterbench.engines.transformers.tasks.interface import Answering
from adapterbench.engines.transformers.tasks.questions import Questioner, end_tokens_of
from adapterbench.engines.transformers.tensors import unwrapped
from adapterbench.errors import InputError, first_line, is_out_of_memory
from adapterbench.experiment.adapter import GENERATION_CONFIG, AdapterSpec
from adapterbench.files import label

_TOKENS_OF_A_PIECE = 128
_MOST_ROWS = 32
_MOST_PROMPT_TOKENS = 4096
# A batch is stopped once only this share of its rows go on, and those go on in a smaller one.
_SHARE_WORTH_A_NEW_BATCH = 0.25
# These fields of a generation config change what greedy generation gives.
_SHAPING = (
    "repetition_penalty",
    "encoder_repetition_penalty",
    "no_repeat_ngram_size",
    "encoder_no_repeat_ngram_size",
    "bad_words_ids",
    "sequence_bias",
    "min_length",
    "min_new_tokens",
    "forced_bos_token_id",
    "suppress_tokens",
    "begin_suppress_tokens",
    "exponential_decay_length_penalty",
)


class AnsweringInText(Generating, Answering):
    """What the tasks share that answer a prompt with text."""

    @cached_property
    def questioner(self) -> Questioner:
        return Questioner(self.prompter, self.wishes)

    def generation_config_of(self, adapter: AdapterSpec | None) -> Any:
        """Returns the generation config that was saved with an adapter, or else the base's."""
        folder = adapter.weights.parent if adapter and adapter.weights else None
        if folder is None or not (folder / GENERATION_CONFIG).is_file():
            return self.wishes
        try:
            return GenerationConfig.from_pretrained(folder)
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"{label(folder / GENERATION_CONFIG)}: {first_line(error)}") from error

    def generation_config_with(self, adapter: AdapterSpec | None, ends: Iterable[int]) -> Any:
        """Returns a copy of `generation_config_of` that stops at these tokens too."""
        config = copy.deepcopy(self.generation_config_of(adapter))
        own = end_tokens_of(config)
        if further := sorted(set(ends) - set(own)):
            config.eos_token_id = [*own, *further]
        return config

    def end_tokens(self, adapter: AdapterSpec | None, in_chat: bool) -> list[int]:
        """Returns the tokens at which an answer is over, with the one that ends a turn first.

        An adapter that taught a plain base to chat ends with a token that the base's config lacks.
        """
        tokenizer = self.prompter.tokenizer
        ends = end_tokens_of(self.generation_config_of(adapter))
        if tokenizer.eos_token_id is not None:
            ends = [tokenizer.eos_token_id, *ends]
        if in_chat:
            added = tokenizer.get_added_vocab()
            texts = reversed(self.questioner.layout_of_chats().ends)
            ends = [*(added[text] for text in texts if text in added), *ends]
        return list(dict.fromkeys(ends))

    def shapes_its_answers(self, adapter: AdapterSpec | None) -> bool:
        """Says whether a generation config, as by a penalty, overrules the likeliest token."""
        return bool(_shaping_of(self.generation_config_of(adapter)))

    def generate_answers(
        self,
        arm: Arm,
        questions: Sequence[Question],
        marking: Marking,
        starts: Mapping[int, Sequence[int]],
        progress: RowProgress,
    ) -> list[Output]:
        return _Generator(self, arm, marking, progress).answer(questions, starts)

    def pieces_of(self, text: str) -> Iterator[list[int]]:
        """Cuts a text into pieces that are short enough to leave room for virtual tokens."""
        ids = self.prompter.encode(text, add_special_tokens=False)
        size = int(min(_TOKENS_OF_A_PIECE, self.context / 2))
        return (ids[start : start + size] for start in range(0, len(ids) - 1, size))


@dataclass
class _Draft:
    """An answer that is being generated. It has an output once it is finished."""

    question: Question
    tokens: list[int] = field(default_factory=list)
    output: Output | None = None


class _Generator:
    """Generates one arm's answers. Rows share a batch only where that keeps their answers."""

    def __init__(
        self, workload: AnsweringInText, arm: Arm, marking: Marking, progress: RowProgress
    ) -> None:
        self._workload = workload
        self._model: Any = arm.model
        self._marking = marking
        self._progress = progress
        self._has_encoder = unwrapped(arm.model).config.is_encoder_decoder
        self._virtual_tokens = methods.virtual_tokens(arm.model)
        config = workload.generation_config_of(arm.spec.adapter)
        self._end_tokens = end_tokens_of(config)
        self._shaping = _shaping_of(config)
        self._most_rows = 1 if rounds_by_batch(arm) else _MOST_ROWS
        # PEFT puts virtual tokens before the padding, and most of `_SHAPING` goes by position.
        by_position = self._shaping.keys() - {"repetition_penalty"}
        self._may_pad = not self._virtual_tokens and (self._has_encoder or not by_position)
        self._may_resume = self._may_pad and not self._has_encoder and self._most_rows > 1

    def answer(
        self, questions: Sequence[Question], starts: Mapping[int, Sequence[int]]
    ) -> list[Output]:
        drafts = list(map(_Draft, questions))
        if self._most_rows > 1 and not self._shaping:
            for draft in drafts:
                for token in starts.get(draft.question.row, ()):
                    self._extend(draft, token)
        while waiting := [draft for draft in drafts if draft.output is None]:
            if not self._may_resume:
                for draft in waiting:
                    draft.tokens.clear()
            lengths = [len(self._input_of(draft)) for draft in waiting]
            sizes = batches_by_length(lengths, _MOST_PROMPT_TOKENS, self._most_rows, self._may_pad)
            for places in sizes:
                if not self._try_generating([waiting[place] for place in places]):
                    break
        return [draft.output for draft in drafts if draft.output]

    def _try_generating(self, batch: Sequence[_Draft]) -> bool:
        """Returns False if the batch does not fit in memory. Later batches are then smaller."""
        try:
            self._generate(batch)
        except RuntimeError as error:
            if len(batch) == 1 or not is_out_of_memory(error):
                raise
            self._most_rows = len(batch) // 2
            return False
        return True

    def _generate(self, batch: Sequence[_Draft]) -> None:
        rows = list(map(self._input_of, batch))
        side = "right" if self._has_encoder else "left"
        inputs = self._workload.prompter.padded(rows, side, self._workload.model.device)
        if not self._has_encoder:
            # A repetition penalty reads the padding too, so a row is padded with its last token.
            ids = inputs["input_ids"]
            inputs["input_ids"] = ids.where(inputs["attention_mask"].bool(), ids[:, -1:])

        # This is a function, since PEFT may copy the arguments of `generate` with all they hold.
        def after_step(sequences: Tensor, *_: Any, **__: Any) -> Tensor:
            for draft, token in zip(batch, sequences[:, -1].tolist(), strict=True):
                self._extend(draft, token)
            self._progress.advance(0)
            going_on = sum(draft.output is None for draft in batch)
            few = _SHARE_WORTH_A_NEW_BATCH * len(batch) if self._may_resume else 0
            return sequences.new_full([len(batch)], going_on <= few, dtype=torch.bool)

        most = max(self._limit(draft, is_thinking=True) - len(draft.tokens) for draft in batch)
        width = 1 if self._has_encoder else max(map(len, rows))
        room = self._workload.context - self._virtual_tokens - width
        self._model.generate(
            **inputs,
            **methods.call_arguments(self._model, inputs["input_ids"]),
            **self._shaping,
            do_sample=False,
            max_new_tokens=int(max(min(most, room), 1)),
            eos_token_id=self._end_tokens or None,
            pad_token_id=self._workload.prompter.pad_id,
            stopping_criteria=StoppingCriteriaList([after_step]),
        )

    def _input_of(self, draft: _Draft) -> list[int]:
        return draft.question.asked if self._has_encoder else draft.question.asked + draft.tokens

    def _extend(self, draft: _Draft, token: int) -> None:
        """Adds a token to an unfinished answer, and finishes the answer if it ends there."""
        if draft.output:
            return
        draft.tokens.append(token)
        count = len(draft.tokens)
        if token in self._end_tokens:
            draft.output = Output(self._text_of(draft.tokens[:-1]), count)
        else:
            text = self._text_of(draft.tokens)
            if self._marking.is_complete(draft.question, text):
                draft.output = Output(text, count)
            elif count >= self._limit(draft, reply_in(text, draft.question.layout).needs_room):
                draft.output = Output(text, count, cut_off=True)
        if draft.output:
            self._progress.advance()

    def _limit(self, draft: _Draft, is_thinking: bool) -> int:
        """Returns the most tokens of an answer, by its limit and by the model's context."""
        chosen = self._workload.experiment.settings.answer_max_tokens
        before = 1 if self._has_encoder else len(draft.question.asked)
        room = self._workload.context - self._virtual_tokens - before
        return int(min(draft.question.limit(chosen, is_thinking), room))

    def _text_of(self, tokens: Sequence[int]) -> str:
        prompter = self._workload.prompter
        if self._has_encoder:
            # A translator starts with the mark of its language, or with a start token.
            special = getattr(prompter.tokenizer, "all_special_ids", ())
            tokens = list(dropwhile(special.__contains__, tokens))
        return prompter.decode(tokens)


def _shaping_of(config: Any) -> dict[str, Any]:
    """Returns those fields of `_SHAPING` that a generation config sets to have an effect."""
    shaping = {}
    for key in _SHAPING:
        value = getattr(config, key, None)
        is_off = value == 1 if key.endswith("repetition_penalty") else value in (0, [])
        if value is not None and (not is_off or key == "forced_bos_token_id"):
            shaping[key] = value
    return shaping


def rounds_by_batch(arm: Arm) -> bool:
    """Says whether the arm's output for one row depends on the rest of its batch.

    An 8-bit layer picks its outliers over all rows and positions, so they affect each other.
    """
    states = (getattr(module, "state", None) for module in arm.model.modules())
    return any(getattr(state, "threshold", 0) for state in states)


def batches_by_length(
    lengths: Sequence[int], most_tokens: int, most_rows: float = math.inf, may_pad: bool = True
) -> Iterator[list[int]]:
    """Yields batches of indices into `lengths`, with similar lengths together."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch:
            is_full = len(batch) >= most_rows or (len(batch) + 1) * lengths[index] > most_tokens
            needs_padding = lengths[index] != lengths[batch[0]]
            if is_full or (needs_padding and not may_pad):
                yield batch
                batch = []
        batch.append(index)
    if batch:
        yield batch
