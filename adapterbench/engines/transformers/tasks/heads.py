"""Chooses the class for a one-pass model: the head that its adapters were trained with, or none."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import transformers

from adapterbench.engines.transformers.arms.weights import Shapes
from adapterbench.engines.transformers.tasks.pretrained import Checkpoint
from adapterbench.errors import InputError
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.implied import HEAD_WEIGHTS
from adapterbench.files import label
from adapterbench.hub import MODEL_FILE
from adapterbench.jsonfile import read_object

# This maps the end of a model class's name to PEFT's name for the task.
_HEADS = {
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "ForQuestionAnswering": "QUESTION_ANS",
    "ForImageClassification": None,
    "ForAudioClassification": None,
    "ForCTC": None,
    "ForMaskedLM": None,
}
# No layer of a real model has this size, so it marks the weights that have a row for each label.
_MARKED_LABELS = 7919


@dataclass(frozen=True)
class Head:
    auto_class: Any
    predicts: bool
    """Whether the model predicts labels, as opposed to giving embeddings."""
    peft_task_type: str | None
    fresh: Sequence[str] = ()
    """The modules that the base has no weights for."""


def choose_head(
    checkpoint: Checkpoint, config: Any, adapters: Sequence[AdapterSpec], saved: Sequence[Shapes]
) -> Head:
    """Returns the head to load, and sets `config.num_labels` to that of the trained weights."""
    architecture = "".join(config.architectures or ())
    built_in = _head_of(architecture)
    head = _wanted_head(config, built_in, adapters, saved)
    if not head:
        wants_encoder = config.is_encoder_decoder or architecture.endswith("EncoderModel")
        encodes = wants_encoder and type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
        auto_class = transformers.AutoModelForTextEncoding if encodes else transformers.AutoModel
        return Head(auto_class, predicts=False, peft_task_type="FEATURE_EXTRACTION")
    # The audio classifiers' names end as those for text do.
    takes_audio = type(config) in transformers.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING
    name = "ForAudioClassification" if takes_audio and head == "ForSequenceClassification" else head
    auto_class = getattr(transformers, f"AutoModel{name}")
    marked = copy.deepcopy(config)
    marked.num_labels = _MARKED_LABELS
    model = checkpoint.skeleton(auto_class, marked)
    label_weights = [
        key for key, weight in model.named_parameters() if weight.shape[:1] == (_MARKED_LABELS,)
    ]
    sizes = (shapes.get(f"base_model.model.{key}") for shapes in saved for key in label_weights)
    labels = next((shape[0] for shape in sizes if shape), config.num_labels)
    fresh = []
    if head != built_in or labels != config.num_labels:
        config.num_labels = labels
        fresh = [name for name, child in model.named_children() if child is not model.base_model]
    return Head(auto_class, predicts=True, peft_task_type=_HEADS[name], fresh=fresh)


def name_the_labels(config: Any, adapters: Sequence[AdapterSpec]) -> None:
    """Takes the names of the labels from a config.json that was saved beside an adapter."""
    files = (spec.weights.with_name(MODEL_FILE) for spec in adapters if spec.weights)
    file = next((each for each in files if each.is_file()), None)
    names = read_object(file).get("id2label") if file else None
    if not (file and names):
        return
    numbers = [str(number) for number in range(config.num_labels)]
    if not isinstance(names, dict) or set(names) != set(numbers):
        raise InputError(
            f"{label(file)}: id2label: does not name the {config.num_labels} labels of the "
            "adapter's head. Correct it, or remove the file."
        )
    config.id2label = {int(number): str(names[number]) for number in numbers}
    config.label2id = {name: number for number, name in config.id2label.items()}


def never_saved(lacking: Sequence[str], saved: Sequence[Shapes]) -> str | None:
    """Returns a module that the base has no weights for, and that a trained adapter lacks too."""
    for shapes, key in product(filter(None, saved), lacking):
        if f"base_model.model.{key}" not in shapes:
            return "pooler" if "pooler" in key else key.partition(".")[0]
    return None


def _head_of(class_name: str) -> str:
    """Returns the key of `_HEADS` that a class's name ends in, or "" if there is none."""
    return next((end for end in _HEADS if class_name.endswith(end)), "")


def _wanted_head(
    config: Any, built_in: str, adapters: Sequence[AdapterSpec], saved: Sequence[Shapes]
) -> str:
    """Returns the key of `_HEADS` that the adapters need, or "" for a model without a head."""
    for spec in adapters:
        if spec.in_memory is not None:
            return built_in
        task_type = spec.config.get("task_type")
        if task_type == "FEATURE_EXTRACTION":
            return ""
        for head, head_task_type in _HEADS.items():
            if head_task_type and head_task_type == task_type:
                return head
        if spec.trained_class:
            return _head_of(spec.trained_class)
    if built_in not in ("", "ForMaskedLM"):
        return built_in
    if any(HEAD_WEIGHTS.search(key) for shapes in saved for key in shapes):
        takes_images = type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
        return "ForImageClassification" if takes_images else "ForSequenceClassification"
    return ""
