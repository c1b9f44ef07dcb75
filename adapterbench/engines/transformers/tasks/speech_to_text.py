"""An encoder hears a clip once, and a decoder writes it down token by token."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import AutoFeatureExtractor, AutoModelForSpeechSeq2Seq, WhisperFeatureExtractor

from adapterbench.engines.transformers.arms.sharing import shared_copy
from adapterbench.engines.transformers.tasks.generating import Answered, Generating
from adapterbench.engines.transformers.tasks.media import audio_batches
from adapterbench.engines.transformers.tasks.prompting import Batch
from adapterbench.engines.transformers.tensors import unwrapped
from adapterbench.errors import InputError
from adapterbench.schema.events import Report
from adapterbench.stats.samples import DECODE, PREFILL

# This is the length of the encoder's output. Only the planning of slices goes by this.
_FRAMES_PER_CLIP = 1500


class SpeechToText(Generating):
    stages: ClassVar = {PREFILL: ("encoder", PREFILL), DECODE: (DECODE,)}
    task_settings = ("audio", "max_new_tokens", "num_beams", "cache_implementation", "batch_size")
    peft_task_types = (None, "SEQ_2_SEQ_LM")
    auto_class = AutoModelForSpeechSeq2Seq

    def load_model(self, quantized: bool) -> Any:
        model = super().load_model(quantized)
        # After a timestamp, Whisper would start again from there, and the arms' work would differ.
        model.generation_config.force_unique_generate_call = True
        return model

    def peft_task_type(self, given: str | None) -> None:
        """Returns None, so that PEFT uses its generic class.

        Its class for SEQ_2_SEQ_LM passes input_ids, which a speech model does not take.
        """

    def encoder(self, model: Any) -> nn.Module:
        encoder: nn.Module = unwrapped(model).get_encoder()
        return encoder

    def encoder_tokens(self, batch: Batch) -> int:
        return self.experiment.settings.batch_size * _FRAMES_PER_CLIP

    def batches(self, virtual: int, report: Report) -> dict[str, list[Batch]]:
        settings = self.experiment.settings
        base = unwrapped(self.model)
        batches = []
        clips = audio_batches(self.experiment, self._extractor(), settings.batch_size, base, report)
        for inputs, prompt in clips:
            start = self._start_tokens(inputs)
            length = start.shape[1]
            inputs["decoder_input_ids"] = start
            prompt.prompt_tokens = length
            batches.append(Batch(inputs, prompt, tokens=start.numel(), length=length))
        room = getattr(base.config, "max_target_positions", self.context) - length
        if settings.max_new_tokens > room:
            raise self.experiment.error("max_new_tokens", f"the decoder has room for {room}.")
        return {"audio": batches}

    def predict(self, model: nn.Module, example: Answered) -> Tensor:
        answer = example.sequences[:, -example.new_tokens : -1]
        read = torch.cat([example.inputs["decoder_input_ids"], answer], dim=1)
        logits: Tensor = model(**example.inputs | {"decoder_input_ids": read}).logits
        return logits[:, -example.new_tokens :].flatten(0, 1)

    def _extractor(self) -> Any:
        try:
            return self.checkpoint.load(AutoFeatureExtractor)
        except InputError:
            # A fine-tuned Whisper is often saved without it, and only its mel bins vary.
            config = unwrapped(self.model).config
            if config.model_type != "whisper":
                raise
            return WhisperFeatureExtractor(config.num_mel_bins)

    def _start_tokens(self, inputs: dict[str, Tensor]) -> Tensor:
        """Returns the decoder's first tokens, which are the same for all arms.

        They ask for a transcript in the language that the base detects.
        """
        base = unwrapped(self.model)
        wishes = self.wishes
        features = next(iter(inputs.values()))
        tokens = [base.generation_config.decoder_start_token_id]
        if getattr(wishes, "lang_to_id", None) and self.device.has_values:
            language = shared_copy(base).eval().detect_language(features, None, wishes)
            tokens += [language, wishes.task_to_id["transcribe"]]
        if no_timestamps := getattr(wishes, "no_timestamps_token_id", None):
            tokens.append(no_timestamps)
        columns = [torch.as_tensor(token, device=base.device) for token in tokens]
        return torch.stack([column.expand(len(features)) for column in columns], dim=1)
