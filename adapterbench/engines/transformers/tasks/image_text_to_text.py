"""A vision tower encodes an image, and a language model answers a prompt about it."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import AutoModelForImageTextToText, AutoProcessor, BatchFeature

from adapterbench.data.prompts import Conversation
from adapterbench.engines.transformers.tasks.composed import (
    composed_config,
    composed_inputs,
    tie_head,
)
from adapterbench.engines.transformers.tasks.generating import Answered, Generating
from adapterbench.engines.transformers.tasks.media import Picture, pictures_of
from adapterbench.engines.transformers.tasks.prompting import Batch, batch_led_by
from adapterbench.engines.transformers.tensors import unwrapped
from adapterbench.errors import first_line
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.events import Report
from adapterbench.schema.generation import Prompt
from adapterbench.stats.samples import DECODE, PREFILL
from adapterbench.worker.devices import Device


class ImageTextToText(Generating):
    stages: ClassVar = {PREFILL: ("vision", PREFILL), DECODE: (DECODE,)}
    task_settings = (
        *(key for key in Generating.task_settings if key != "prompt_tokens"),
        "images",
        "image_size",
        "image_splitting",
    )
    peft_task_types = ("CAUSAL_LM",)
    auto_class = AutoModelForImageTextToText

    def __init__(self, experiment: Experiment, device: Device) -> None:
        super().__init__(experiment, device)
        self._processor = None
        if compose := experiment.settings.compose:
            self.name = (
                f"{compose.vision_encoder} + {compose.language_model}, "
                f"shuffled by {compose.pixel_shuffle_factor}"
            )
        else:
            self._processor = self.checkpoint.load(AutoProcessor)
        owner, method = self.encoding(self.model)
        if not hasattr(owner, method):
            raise self.checkpoint.error("has no vision tower that can be timed apart.")

    def load_config(self) -> Any:
        return composed_config(self.checkpoint) if self.experiment.settings.compose else None

    def load_model(self, quantized: bool) -> Any:
        model = super().load_model(quantized)
        if self.experiment.settings.compose:
            tie_head(model)
        return model

    def encoder(self, model: Any) -> nn.Module | None:
        base = unwrapped(model)
        tower = base.get_encoder(modality="image")
        return None if tower is base else tower

    def encoding(self, model: Any) -> tuple[Any, str]:
        """Names the method that runs the tower and also the projection into the language model."""
        return unwrapped(model).base_model, "get_image_features"

    def encoder_tokens(self, batch: Batch) -> int:
        patch = getattr(unwrapped(self.model).config.vision_config, "patch_size", 16)
        return int(batch.inputs["pixel_values"].numel() // (3 * patch**2))

    def batches(self, virtual: int, report: Report) -> dict[str, list[Batch]]:
        """Returns the batches by category, pairing prompts and images until each has been used."""
        pictures = pictures_of(self.experiment)
        size = self.experiment.settings.batch_size
        found = {}
        for category, prompts in self.experiment.prompts.items():
            count = max(len(prompts), len(pictures))
            texts = batch_led_by([self._text(prompt) for prompt in prompts], 0, count)
            pairs = list(zip(texts, batch_led_by(pictures, 0, count), strict=True))
            room = self.room(category, virtual)
            found[category] = [
                self._batch(batch_led_by(pairs, n, size), room) for n in range(count)
            ]
        return found

    def predict(self, model: nn.Module, example: Answered) -> Tensor:
        inputs = dict(example.inputs)
        added = example.new_tokens - 1
        prompt = inputs["input_ids"]
        for key, value in inputs.items():
            if isinstance(value, Tensor) and value.shape == prompt.shape:
                is_mask = key == "attention_mask"
                # The answer's tokens get a one in the mask, and a zero in any other such input.
                inputs[key] = nn.functional.pad(value, (0, added), value=is_mask)
        answer = example.sequences[:, -example.new_tokens : -1]
        inputs["input_ids"] = torch.cat([prompt, answer], dim=1)
        logits: Tensor = model(**inputs).logits[:, -example.new_tokens :]
        return logits.flatten(0, 1)

    def _text(self, prompt: str | Conversation) -> str:
        """Returns a prompt's text, with the model's image placeholder in the first user turn."""
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not getattr(self._processor, "chat_template", None):
            mark = str(getattr(self._processor, "image_token", ""))
            return mark + "\n".join(turn["content"] for turn in turns)
        assert self._processor
        messages: list[Any] = [
            {"role": turn["role"], "content": [{"type": "text", "text": turn["content"]}]}
            for turn in turns
        ]
        first = next((message for message in messages if message["role"] == "user"), messages[0])
        first["content"].insert(0, {"type": "image"})
        return str(self._processor.apply_chat_template(messages, add_generation_prompt=True))

    def _batch(self, pairs: Sequence[tuple[str, Picture]], room: int | None) -> Batch:
        texts = [text for text, _ in pairs]
        pictures = [picture for _, picture in pairs]
        model = unwrapped(self.model)
        if self._processor is None:
            inputs = composed_inputs(model.config, self.prompter, texts, pictures)
        else:
            inputs = self._process(texts, pictures)
        lengths = inputs["attention_mask"].sum(1).tolist()
        if room is not None and max(lengths) > room:
            raise self.experiment.error(
                "images",
                f"{pictures[0].label} and its prompt take {max(lengths)} tokens, and the model has "
                f"room for {room}. Shorten the prompt, or lower image_size or image_splitting.",
            )
        prompt = Prompt(
            prompt=texts[0],
            image=pictures[0].label,
            prompt_tokens=lengths[0],
            padded_tokens=max(lengths) if len(pairs) > 1 else None,
        )
        placed = BatchFeature(inputs).to(device=model.device, dtype=model.dtype)
        return Batch(dict(placed), prompt, tokens=sum(lengths), length=max(lengths))

    def _process(self, texts: list[str], pictures: list[Picture]) -> dict[str, Any]:
        assert self._processor
        splitting = self.experiment.settings.image_splitting
        can_split = hasattr(self._processor.image_processor, "do_image_splitting")
        if splitting is not None and not can_split:
            raise self.experiment.error("image_splitting", "this model lacks it. Use null.")
        start = self._processor.tokenizer.bos_token
        options = {} if splitting is None else {"do_image_splitting": splitting}
        try:
            return dict(
                self._processor(
                    text=texts,
                    images=[[picture.image] for picture in pictures],
                    padding=len(texts) > 1,
                    padding_side="left",
                    add_special_tokens=not (start and texts[0].startswith(start)),
                    return_tensors="pt",
                    **options,
                )
            )
        except ValueError as error:
            problem = f"the model refuses {pictures[0].label} with its prompt: {first_line(error)}"
            raise self.experiment.error("images", problem) from error
