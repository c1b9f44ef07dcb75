"""An encoder reads the prompt once, and a decoder answers it token by token."""

from typing import Any, ClassVar

from torch import Tensor, nn
from transformers import AutoModelForSeq2SeqLM

from adapterbench import methods
from adapterbench.stats.samples import DECODE, PREFILL
from adapterbench.tensors import unwrapped
from adapterbench.workloads.generating import Answered, Generating


class Seq2Seq(Generating):
    stages: ClassVar = {PREFILL: ("encoder", PREFILL), DECODE: (DECODE,)}
    peft_task_types = ("SEQ_2_SEQ_LM",)
    auto_class = AutoModelForSeq2SeqLM

    def encoder(self, model: Any) -> nn.Module:
        encoder: nn.Module = unwrapped(model).get_encoder()
        return encoder

    def predict(self, model: nn.Module, passage: Answered) -> Tensor:
        output = model(
            **passage.inputs,
            decoder_input_ids=passage.sequences[:, :-1],
            **methods.call_arguments(model, passage.inputs["input_ids"]),
        )
        logits: Tensor = output.logits[:, -passage.new_tokens :]
        return logits.flatten(0, 1)
