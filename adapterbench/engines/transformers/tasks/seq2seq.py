"""An encoder reads the prompt once, and a decoder answers it token by token."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor, nn
from transformers import AutoModelForSeq2SeqLM

from adapterbench.answers.questions import Question
from adapterbench.data.prompts import Example
from adapterbench.engines.transformers.arms import methods
from adapterbench.engines.transformers.tasks.answering import AnsweringInText
from adapterbench.engines.transformers.tasks.generating import Answered
from adapterbench.engines.transformers.tensors import unwrapped
from adapterbench.stats.samples import DECODE, PREFILL


class Seq2Seq(AnsweringInText):
    stages: ClassVar = {PREFILL: ("encoder", PREFILL), DECODE: (DECODE,)}
    peft_task_types = ("SEQ_2_SEQ_LM",)
    auto_class = AutoModelForSeq2SeqLM

    def encoder(self, model: Any) -> nn.Module:
        encoder: nn.Module = unwrapped(model).get_encoder()
        return encoder

    def predict(self, model: nn.Module, example: Answered) -> Tensor:
        output = model(
            **example.inputs,
            decoder_input_ids=example.sequences[:, :-1],
            **methods.call_arguments(model, example.inputs["input_ids"]),
        )
        logits: Tensor = output.logits[:, -example.new_tokens :]
        return logits.flatten(0, 1)

    def question(self, row: int, example: Example) -> Question:
        return self.questioner.translating(row, example)

    def has_room(self, question: Question, virtual: int) -> bool:
        return max(len(question.prompt), len(question.answer)) + virtual <= self.context

    def answer_logits(self, model: nn.Module, questions: Sequence[Question]) -> list[Tensor]:
        base = unwrapped(self.model)
        inputs = self.prompter.padded([q.prompt for q in questions], "right", base.device)
        start = base.generation_config.decoder_start_token_id
        answers = self.prompter.padded(
            [[start, *q.answer] for q in questions], "right", base.device
        )
        longest = answers["input_ids"].shape[1] - 1
        logits = self.predict(
            model, Answered(inputs, sequences=answers["input_ids"], new_tokens=longest)
        )
        pairs = zip(questions, logits.split(longest), strict=True)
        return [rows[: len(question.answer)] for question, rows in pairs]

    def general_questions(self, text: str) -> list[Question]:
        """Returns questions in which the decoder goes on from the first half of a piece of text."""
        questions: list[Question] = []
        for piece in self.pieces_of(text):
            middle = len(piece) // 2
            first = piece[:middle]
            questions.append(
                Question(
                    row=len(questions), text="", asked=first, prompt=first, answer=piece[middle:]
                )
            )
        return questions
