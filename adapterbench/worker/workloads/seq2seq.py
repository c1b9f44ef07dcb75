"""An encoder reads the prompt once, and a decoder answers it token by token."""

from typing import Any, ClassVar

from torch import Tensor, nn
from transformers import AutoModelForSeq2SeqLM

from adapterbench.stats.samples import DECODE, PREFILL
from adapterbench.worker.arms import methods
from adapterbench.worker.tensors import unwrapped
from adapterbench.worker.workloads.generating import Answered, Generating


class Seq2Seq(Generating):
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
