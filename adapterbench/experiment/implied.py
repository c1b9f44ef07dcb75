"""The base and the task that a trained adapter implies, where the user named none."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from adapterbench.errors import InputError, show
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.sources import Sources
from adapterbench.experiment.weight_files import tensor_names, without_untrained_pairs
from adapterbench.hub import lacks_revision, model_config
from adapterbench.settings.layers import Layer

Implied = tuple[list[Layer], list[str]]
"""The layers of implied settings, and the warnings that tell the user of them."""

DEFAULT_TASK = "text-generation"
_ONE_PASS_TYPES = ("SEQ_CLS", "TOKEN_CLS", "FEATURE_EXTRACTION", "QUESTION_ANS")
_GENERATING_TYPES = ("CAUSAL_LM", "SEQ_2_SEQ_LM")
_ONE_PASS_CLASS = re.compile(r"((?<!Head)Model|MaskedLM|Classification|Answering|CTC|PreTraining)$")
_SPEECH_TYPES = ("whisper", "moonshine", "speech_to_text", "speech-encoder-decoder")
_VISION = re.compile(r"\.(visual|vision_\w+|multi_modal_projector|connector)\.")
HEAD_WEIGHTS = re.compile(r"^base_model\.model\.(classifier|score|classification_head)\.")


def trained_base(adapter: AdapterSpec | None, given: Sequence[Layer], sources: Sources) -> Implied:
    """Returns the base model that a trained adapter names, unless the user set `model_id`.

    Trained weights only fit the base that they were trained on.
    """
    if not (adapter and adapter.weights) or _any_layer_sets(given, "model_id"):
        return [], []
    name = adapter.config.get("base_model_name_or_path")
    revision = adapter.config.get("revision")
    if not name and sources.settings.gguf_model and sources.settings.gguf_adapter:
        return [], []
    if not name:
        problem = f"{adapter.source}: names no base for its weights"
        if adapter.single_file and _has_default_model(sources):
            raise InputError(f"{problem}. Name the pipeline with --set model_id=...")
        assumed = f"model_id={show(sources.settings.model_id)} is assumed"
        return [], [f"{problem}, so {assumed}. If they were trained on another, set model_id."]
    source = f"{adapter.source} (base_model_name_or_path)"
    folder = adapter.weights.parent
    notes = []
    on_the_hub = isinstance(name, str) and not os.path.exists(folder / name)
    # Some trainers wrote their own name into `revision`, so the hub may not know it.
    if revision and on_the_hub and not _any_layer_sets(given, "revision"):
        with suppress(ValueError, TypeError):
            if lacks_revision(name, revision):
                lacked = f"{adapter.source}: revision: {name} has no {show(revision)}"
                notes = [f"{lacked}, so its default revision is used."]
                revision = None
    return [Layer(source, {"model_id": name, "revision": revision}, folder)], notes


def implied_task(adapter: AdapterSpec | None, given: Sequence[Layer], sources: Sources) -> Implied:
    """Returns the task that the base and the adapter imply, unless one was chosen."""
    settings = sources.settings
    weights = adapter.weights if adapter else None
    chosen = _any_layer_sets(given, "task") or settings.task != DEFAULT_TASK
    if chosen or (_has_default_model(sources) and not weights):
        return [], []
    with suppress(InputError):
        base = model_config(sources.model(), settings.revision)
        tensors = tensor_names(weights)
        if weights and any(map(_VISION.search, tensors)):
            # Targets such as q_proj also match a vision tower, which training on text never moves.
            tensors = without_untrained_pairs(weights, tensors)
        found = infer_task(base, adapter, tensors, takes_images=bool(settings.images))
        if found:
            # With a folder, the layer is no override, so the result is routed as the folder's.
            return [replace(found.layer, folder=sources.root)], [f"{found} Set task to choose."]
    return [], []


def _any_layer_sets(layers: Sequence[Layer], key: str) -> bool:
    return any(key in layer.values for layer in layers)


def _has_default_model(sources: Sources) -> bool:
    return bool(sources.settings.model_id == sources.layers[0].values["model_id"])


class Inferred(NamedTuple):
    """A task that was inferred, and the reason, which the user is told."""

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
