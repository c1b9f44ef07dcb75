"""Loads a diffusers pipeline, or builds one with random weights from its configs."""

import importlib
from importlib.util import find_spec
from typing import Any

import torch
import transformers

from adapterbench.errors import InputError, missing_extra, show
from adapterbench.experiment.hub import PIPELINE_FILE, index_file
from adapterbench.experiment.jsonfile import read_object
from adapterbench.worker.devices import Device
from adapterbench.worker.workloads.pretrained import Checkpoint

# The images are never shown, and the checker is no part of making them.
_LEFT_OUT = ("safety_checker", "feature_extractor")


def require_diffusers() -> None:
    if not find_spec("diffusers"):
        raise InputError(missing_extra('The task "text-to-image"', "diffusion"))


def load_pipeline(checkpoint: Checkpoint, device: Device) -> Any:
    import diffusers

    experiment = checkpoint.experiment
    settings = experiment.settings
    with checkpoint.explained():
        file = index_file(experiment.model, checkpoint.revision)
    if file.name != PIPELINE_FILE:
        raise checkpoint.error(f"is no diffusers pipeline: it has no {PIPELINE_FILE}.")
    index = read_object(file)
    parts = {k: v for k, v in index.items() if isinstance(v, list) and not k.startswith("_")}
    left_out = {name: None for name in parts if name in _LEFT_OUT or None in parts[name]}
    # Half precision is not diffusers' default, and some decoders give black images in it.
    dtype = getattr(torch, settings.dtype.replace("auto", "float32"))
    building = settings.random_weights or not device.has_values
    if building or not experiment.trust_remote_code:
        kind = _library_class(checkpoint, ["diffusers", index.get("_class_name")])
        kinds = {
            name: _library_class(checkpoint, named)
            for name, named in parts.items()
            if name not in left_out
        }
    if building:
        torch.manual_seed(settings.seed)
        with checkpoint.explained():
            built = {name: _build(checkpoint, name, cls, device) for name, cls in kinds.items()}
            options = {k: v for k, v in index.items() if k not in parts and not k.startswith("_")}
            pipeline = kind(**options, **left_out, **built)
        for part in built.values():
            if isinstance(part, torch.nn.Module):
                torch.nn.Module.to(part, dtype)
    else:
        pipeline = checkpoint.load(diffusers.DiffusionPipeline, dtype=dtype, **left_out)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline.to(device.first()) if device.has_values else pipeline


def _library_class(checkpoint: Checkpoint, named: list[Any]) -> Any:
    """Returns the class that a pipeline's index names as [library, class].

    It refuses a class from outside diffusers and transformers, since diffusers would import
    whichever module the index names.
    """
    if len(named) == 2 and isinstance(named[1], str):
        library: Any = importlib.import_module(
            "transformers" if named[0] == "transformers" else "diffusers"
        )
        if named[0] not in ("diffusers", "transformers"):
            library = getattr(library.pipelines, str(named[0]), None)
        found = getattr(library, named[1], None)
        if isinstance(found, type):
            return found
    raise checkpoint.error(
        f"needs {show(named)}, which is no class of diffusers or transformers. If you trust its "
        "code, pass --trust-remote-code and use its weights."
    )


def _build(checkpoint: Checkpoint, name: str, kind: Any, device: Device) -> Any:
    """Builds one part of a pipeline: a model with random weights, or else the part as saved."""
    model = checkpoint.experiment.model
    where = {"subfolder": name, "revision": checkpoint.revision}
    if not issubclass(kind, torch.nn.Module):
        return kind.from_pretrained(model, **where)
    with torch.device(device.first()):
        if issubclass(kind, transformers.PreTrainedModel):
            return kind._from_config(kind.config_class.from_pretrained(model, **where)).eval()
        return kind.from_config(kind.load_config(model, **where)).eval()
