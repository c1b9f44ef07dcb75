"""Infers the task from what a base and its adapter say of themselves."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from adapterbench.errors import show
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.layers import Layer

DEFAULT_TASK = "text-generation"
_ONE_PASS_TYPES = ("SEQ_CLS", "TOKEN_CLS", "FEATURE_EXTRACTION", "QUESTION_ANS")
_GENERATING_TYPES = ("CAUSAL_LM", "SEQ_2_SEQ_LM")
_ONE_PASS_CLASS = re.compile(r"((?<!Head)Model|MaskedLM|Classification|Answering|CTC|PreTraining)$")
_SPEECH_TYPES = ("whisper", "moonshine", "speech_to_text", "speech-encoder-decoder")
_VISION = re.compile(r"\.(visual|vision_\w+|multi_modal_projector|connector)\.")
HEAD_WEIGHTS = re.compile(r"^base_model\.model\.(classifier|score|classification_head)\.")


class Inferred(NamedTuple):
    task: str
    reason: str

    @property
    def layer(self) -> Layer:
        return Layer("the checkpoint", {"task": self.task})

    def __str__(self) -> str:
        return f"The task is taken to be {show(self.task)}, since {self.reason}."


def infer_task(
    base: Mapping[str, Any],
    adapter: AdapterSpec | None = None,
    tensors: Sequence[str] = (),
    takes_images: bool = False,
) -> Inferred | None:
    """Returns the task and the reason for it, or None if nothing speaks against the default.

    `base` is the base model's config, or a pipeline's index.
    """
    if "_class_name" in base or (adapter and adapter.single_file):
        return Inferred("text-to-image", "the base is a diffusers pipeline")
    task_type = adapter.config.get("task_type") if adapter else None
    if task_type in _ONE_PASS_TYPES:
        return Inferred("forward", f"the adapter's task_type is {task_type}")
    if any(map(HEAD_WEIGHTS.search, tensors)):
        return Inferred("forward", "the adapter's weights hold a classifier's head")
    names = base.get("architectures")
    if adapter and adapter.trained_class:
        base_class = adapter.trained_class
    else:
        base_class = str(names[0]) if names else ""
    auto_map = str(base.get("auto_map"))
    generates = task_type in _GENERATING_TYPES or "AutoModelForCausalLM" in auto_map
    if _ONE_PASS_CLASS.search(base_class) and not generates:
        return Inferred("forward", f"the base is a {base_class}")
    if base.get("model_type") in _SPEECH_TYPES:
        return Inferred("speech-to-text", f"the base is a {base['model_type']} model")
    if "vision_config" in base and takes_images:
        return Inferred("image-text-to-text", "the base reads images, and images is set")
    if base.get("is_encoder_decoder") and task_type != "CAUSAL_LM":
        return Inferred("seq2seq", "the base has an encoder and a decoder")
    if "vision_config" in base and any(map(_VISION.search, tensors)):
        return Inferred("image-text-to-text", "the adapter's weights reach into the vision tower")
    return None
