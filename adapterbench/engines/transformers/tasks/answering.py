"""What the tasks share that answer a prompt with text."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList

from adapterbench.answers.marking import Question
from adapterbench.engines.transformers.arms import methods
from adapterbench.engines.transformers.tasks.generating import Generating
from adapterbench.engines.transformers.tasks.interface import Answering
from adapterbench.engines.transformers.tasks.questions import Questioner
from adapterbench.engines.transformers.tensors import unwrapped

_TOKENS_OF_A_PIECE = 128


class AnsweringInText(Generating, Answering):
    """A generating task whose model can be scored on a data set's answers."""

    @cached_property
    def questioner(self) -> Questioner:
        ends = self.wishes.eos_token_id
        if isinstance(ends, int):
            ends = [ends]
        return Questioner(self.prompter, ends or ())

    def spoken(self, tokens: Sequence[int]) -> str:
        return self.prompter.decode(tokens)

    def generate_answers(self, model: Any, questions: Sequence[Question]) -> list[str]:
        has_encoder = unwrapped(model).config.is_encoder_decoder
        rows = [question.asked for question in questions]
        inputs = self.prompter.padded(rows, "right" if has_encoder else "left", self.model.device)
        # The decoder of an encoder-decoder starts from a single token.
        decoder_start_length = 1 if has_encoder else max(map(len, rows))
        room = self.context - methods.virtual_tokens(model) - decoder_start_length
        outputs: list[str] = []
        steps = 0

        def have_ended(sequences: Tensor, *_: Any, **__: Any) -> Tensor:
            """Keeps the answers so far in `outputs`, and stops once all of them have ended."""
            nonlocal steps
            steps += 1
            made = list(zip(questions, sequences[:, -steps:].tolist(), strict=True))
            outputs[:] = [self.spoken(tokens[: q.new_tokens]) for q, tokens in made]
            ended = [q.read(text)[1] for q, text in zip(questions, outputs, strict=True)]
            return sequences.new_full([len(made)], all(ended), dtype=torch.bool)

        wanted = max(question.new_tokens for question in questions)
        model.generate(
            **inputs,
            **methods.call_arguments(model, inputs["input_ids"]),
            max_new_tokens=int(max(min(room, wanted), 1)),
            do_sample=False,
            stopping_criteria=StoppingCriteriaList([have_ended]),
        )
        return outputs

    def pieces_of(self, text: str) -> Iterator[list[int]]:
        """Cuts a text into pieces that are short enough to leave room for virtual tokens."""
        ids = self.prompter.encode(text, add_special_tokens=False)
        size = int(min(_TOKENS_OF_A_PIECE, self.context / 2))
        return (ids[start : start + size] for start in range(0, len(ids) - 1, size))
