"""Chooses the class for a one-pass model: the head that its adapters were trained with, or none."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import transformers

from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.tasks import HEAD_WEIGHTS
from adapterbench.worker.arms.weights import Shapes
from adapterbench.worker.workloads.pretrained import Checkpoint

# By how the name of a class ends, with PEFT's name for the task.
_HEADS = {
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "ForQuestionAnswering": "QUESTION_ANS",
    "ForImageClassification": None,
    "ForAudioClassification": None,
    "ForCTC": None,
    "ForMaskedLM": None,
}
# No layer of a real model has this size.
_MARKED_LABELS = 7919


@dataclass(frozen=True)
class Head:
    auto_class: Any
    predicts: bool
    """Labels, as opposed to giving embeddings."""
    peft_task_type: str | None
    fresh: Sequence[str] = ()
    """The modules that the base has no weights for."""


def choose_head(
    checkpoint: Checkpoint, config: Any, adapters: Sequence[AdapterSpec], saved: Sequence[Shapes]
) -> Head:
    """Sets the number of labels in `config` to that of the trained weights."""
    built_in = _head_of("".join(config.architectures or ()))
    head = _wanted_head(config, built_in, adapters, saved)
    if not head:
        halved = config.is_encoder_decoder or "".join(config.architectures or ()).endswith(
            "EncoderModel"
        )
        encodes = halved and type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
        auto_class = transformers.AutoModelForTextEncoding if encodes else transformers.AutoModel
        return Head(auto_class, False, "FEATURE_EXTRACTION")
    # The audio classifiers' names end as those for text do.
    hears = type(config) in transformers.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING
    name = "ForAudioClassification" if hears and head == "ForSequenceClassification" else head
    auto_class, marked = getattr(transformers, f"AutoModel{name}"), copy.deepcopy(config)
    marked.num_labels = _MARKED_LABELS
    model = checkpoint.skeleton(auto_class, marked)
    last = [n for n, weight in model.named_parameters() if weight.shape[:1] == (_MARKED_LABELS,)]
    sizes = (shapes.get(f"base_model.model.{name}") for shapes in saved for name in last)
    labels = next((shape[0] for shape in sizes if shape), config.num_labels)
    fresh = []
    if head != built_in or labels != config.num_labels:
        config.num_labels = labels
        fresh = [name for name, child in model.named_children() if child is not model.base_model]
    return Head(auto_class, True, _HEADS[name], fresh)


def _head_of(class_name: str) -> str:
    return next((end for end in _HEADS if class_name.endswith(end)), "")


def _wanted_head(
    config: Any, built_in: str, adapters: Sequence[AdapterSpec], saved: Sequence[Shapes]
) -> str:
    for spec in adapters:
        if spec.in_memory is not None:
            return built_in
        if (task_type := spec.config.get("task_type")) == "FEATURE_EXTRACTION":
            return ""
        if head := next((end for end, kind in _HEADS.items() if kind and kind == task_type), ""):
            return head
        if spec.trained_class:
            return _head_of(spec.trained_class)
    if built_in not in ("", "ForMaskedLM"):
        return built_in
    if any(HEAD_WEIGHTS.search(key) for shapes in saved for key in shapes):
        sees = type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
        return "ForImageClassification" if sees else "ForSequenceClassification"
    return ""
