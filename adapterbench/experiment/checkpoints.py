"""The settings that a trained adapter and its base imply, where the user gave none."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from adapterbench.errors import InputError, show
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.hub import lacks_revision, model_config
from adapterbench.experiment.layers import Layer
from adapterbench.experiment.sources import Sources
from adapterbench.experiment.tasks import DEFAULT_TASK, infer_task
from adapterbench.experiment.weight_files import tensor_names

Implied = tuple[list[Layer], list[str]]
"""The layers of implied settings, and the warnings that tell the user of them."""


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
    chosen = (
        _any_layer_sets(given, "task") or settings.task != DEFAULT_TASK or sources.engine.served
    )
    if chosen or (_has_default_model(sources) and not weights):
        return [], []
    with suppress(InputError):
        base = model_config(sources.model(), settings.revision)
        found = infer_task(base, adapter, tensor_names(weights), takes_images=bool(settings.images))
        if found:
            # With a folder, the layer is no override, so the result is routed as the folder's.
            return [replace(found.layer, folder=sources.root)], [f"{found} Set task to choose."]
    return [], []


def _any_layer_sets(layers: Sequence[Layer], key: str) -> bool:
    return any(key in layer.values for layer in layers)


def _has_default_model(sources: Sources) -> bool:
    return bool(sources.settings.model_id == sources.layers[0].values["model_id"])
