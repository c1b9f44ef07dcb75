"""A causal language model continues prompts."""

import inspect
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from adapterbench.answers.questions import Question
from adapterbench.data.prompts import Example
from adapterbench.engines.transformers.arms import methods
from adapterbench.engines.transformers.tasks.answering import AnsweringInText
from adapterbench.stats.samples import DECODE, PREFILL
from adapterbench.worker.timing.turns import Requests, in_turns

# Unless quality_tokens is set, outputs are compared on this many tokens of the user's prompts.
QUALITY_TOKENS = 8192
# The default prompts get fewer. They are made for timing, and a default run should spend its time
# on that.
QUALITY_TOKENS_BY_DEFAULT = 200
# A compared input is cut to this many tokens, since each arm's logits for it are held at once.
LONGEST_INPUT = 1024


class TextGeneration(AnsweringInText):
    stages: ClassVar = {PREFILL: (PREFILL,), DECODE: (DECODE,)}
    peft_task_types = ("CAUSAL_LM",)
    auto_class: Any = AutoModelForCausalLM

    def load_config(self) -> Any:
        """Returns the checkpoint's config, and chooses the class for a vision-language model."""
        config = self.checkpoint.load(AutoConfig)
        if config.is_encoder_decoder and hasattr(config, "num_mel_bins"):
            raise self.checkpoint.wrong_task()
        if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder:
            whole: Any = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
            alone = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
            if whole is not alone and (not alone or self._trained_on(whole.__name__)):
                self.auto_class = AutoModelForImageTextToText
                if not self.experiment.checkpoint:
                    self.notes.append(
                        f"The base is loaded as a {whole.__name__}, and given text alone. To time "
                        'it with images, set task to "image-text-to-text".'
                    )
        return config

    def _trained_on(self, wrapper: str) -> bool:
        """Says whether an adapter was trained on the whole vision-language model, `wrapper`.

        Inside such a model, the language model's layers have other names.
        """
        adapters = self.experiment.adapters
        names = [key for shapes in self.saved.of_sound(adapters) for key in shapes]
        names += [str(spec.config.get("target_modules")) for spec in adapters]
        recorded = any(spec.trained_class == wrapper for spec in adapters)
        return recorded or any("language_model" in name for name in names)

    def evaluation_inputs(self, requests: Requests) -> list[Tensor]:
        settings = self.experiment.settings
        users_prompts = settings.prompts_file or settings.dataset
        default = QUALITY_TOKENS if users_prompts else QUALITY_TOKENS_BY_DEFAULT
        left = settings.quality_tokens or default
        longest = min(left, LONGEST_INPUT)
        chosen = []
        for request in in_turns(requests):
            inputs = request.payload.inputs
            ids = inputs["input_ids"][0][inputs["attention_mask"][0].bool()][:longest]
            if len(ids) <= left:
                left -= len(ids)
                chosen.append(ids)
        return chosen

    def predict(self, model: nn.Module, example: Tensor) -> Tensor:
        ids = example[None]
        output = model(
            input_ids=ids, attention_mask=torch.ones_like(ids), **methods.call_arguments(model, ids)
        )
        # Virtual tokens come first, and have logits of their own.
        logits: Tensor = output.logits[0, -len(example) :]
        return logits

    def next_tokens(self, example: Tensor) -> Tensor:
        return example[1:]

    def question(self, row: int, example: Example) -> Question:
        return self.questioner.continuing(row, example)

    def has_room(self, question: Question, virtual: int) -> bool:
        longest = max(len(question.prompt) + len(question.answer), len(question.asked) + 1)
        return longest + virtual <= self.context

    def answer_logits(self, model: nn.Module, questions: Sequence[Question]) -> list[Tensor]:
        rows = [question.prompt + question.answer for question in questions]
        # On the right, padding changes nothing for the tokens before it.
        inputs = self.prompter.padded(rows, "right", self.model.device)
        arguments = methods.call_arguments(model, inputs["input_ids"])
        width = max(map(len, rows))
        # The logits of a long prompt would take gigabytes.
        if "logits_to_keep" in inspect.signature(type(self.model).forward).parameters:
            arguments["logits_to_keep"] = width + 1 - min(len(q.prompt) for q in questions)
        # Positions count from the end, since the logits may lack their start, or have virtual
        # tokens before it.
        return [
            logits[len(question.prompt) - 1 - width :][: len(question.answer) + 1]
            for question, logits in zip(questions, model(**inputs, **arguments).logits, strict=True)
        ]

    def general_questions(self, text: str) -> list[Question]:
        questions: list[Question] = []
        for piece in self.pieces_of(text):
            first = self.prompter.leading_special_tokens + piece[:1]
            questions.append(
                Question(row=len(questions), text="", asked=first, prompt=first, answer=piece[1:])
            )
        return questions
