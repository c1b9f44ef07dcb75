"""What the tasks share that answer a prompt with text."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList

from adapterbench.worker.arms import methods
from adapterbench.worker.marking import Question
from adapterbench.worker.tensors import unwrapped
from adapterbench.worker.workloads.generating import Generating
from adapterbench.worker.workloads.interface import Answering
from adapterbench.worker.workloads.questions import Questioner

_TOKENS_OF_A_PIECE = 128


class AnsweringInText(Generating, Answering):
    @cached_property
    def questioner(self) -> Questioner:
        ends = self.wishes.eos_token_id
        return Questioner(self.prompter, [ends] if isinstance(ends, int) else ends or ())

    def spoken(self, tokens: Sequence[int]) -> str:
        return self.prompter.decode(tokens)

    def generate_answers(self, model: Any, questions: Sequence[Question]) -> list[str]:
        has_encoder, outputs = unwrapped(model).config.is_encoder_decoder, list[str]()
        rows, steps = [question.asked for question in questions], 0
        inputs = self.prompter.padded(rows, "right" if has_encoder else "left", self.model.device)
        room = (
            self.context
            - methods.virtual_tokens(model)
            - (1 if has_encoder else max(map(len, rows)))
        )

        def have_ended(sequences: Tensor, *_: Any, **__: Any) -> Tensor:
            nonlocal steps
            steps += 1
            made = list(zip(questions, sequences[:, -steps:].tolist(), strict=True))
            outputs[:] = [self.spoken(tokens[: q.new_tokens]) for q, tokens in made]
            ended = [q.read(text)[1] for q, text in zip(questions, outputs, strict=True)]
            return sequences.new_full([len(made)], all(ended), dtype=torch.bool)

        model.generate(
            **inputs,
            **methods.call_arguments(model, inputs["input_ids"]),
            max_new_tokens=int(max(min(room, max(q.new_tokens for q in questions)), 1)),
            do_sample=False,
            stopping_criteria=StoppingCriteriaList([have_ended]),
        )
        return outputs

    def pieces_of(self, text: str) -> Iterator[list[int]]:
        """Short enough to leave any model room for virtual tokens."""
        ids = self.prompter.encode(text, add_special_tokens=False)
        size = int(min(_TOKENS_OF_A_PIECE, self.context / 2))
        return (ids[start : start + size] for start in range(0, len(ids) - 1, size))
