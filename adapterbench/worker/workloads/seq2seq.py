"""An encoder reads the prompt once, and a decoder answers it token by token."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import AutoModelForSeq2SeqLM

from adapterbench.experiment.conversations import as_plain_text
from adapterbench.experiment.prompts import Example
from adapterbench.stats.samples import DECODE, PREFILL
from adapterbench.worker.arms import methods
from adapterbench.worker.tensors import unwrapped
from adapterbench.worker.workloads.generating import Answered, Generating
from adapterbench.worker.workloads.interface import Answering


class Seq2Seq(Generating, Answering):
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

    def encode_example(self, example: Example) -> tuple[list[int], list[int]]:
        return self.prompter.encode_prompt(example.prompt).ids, self.prompter.target(
            as_plain_text(example.answer)
        )

    def has_room(self, prompt: list[int], answer: list[int], virtual: int) -> bool:
        return max(len(prompt), len(answer)) + virtual <= self.context

    def answer_logits(self, model: nn.Module, prompt: list[int], answer: list[int]) -> Tensor:
        base = unwrapped(self.model)
        inputs = self.prompter.padded([prompt], "right", base.device)
        start = base.generation_config.decoder_start_token_id
        sequences = torch.tensor([[start, *answer]], device=base.device)
        return self.predict(model, Answered(inputs, sequences, len(answer)))
