"""A diffusers pipeline encodes a prompt, denoises latents step by step, and decodes them."""

import copy
import importlib
import inspect
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers
from PIL import ImageStat
from torch import Tensor, nn

from adapterbench.engines.transformers.arms.diffusion_files import OF_A_TEXT_ENCODER, converted
from adapterbench.engines.transformers.arms.sharing import shared_copy
from adapterbench.engines.transformers.tasks.interface import Workload
from adapterbench.engines.transformers.tasks.pretrained import Checkpoint
from adapterbench.engines.transformers.tasks.prompting import batch_led_by
from adapterbench.engines.transformers.tasks.steps import at_first_call
from adapterbench.engines.transformers.tensors import unwrapped
from adapterbench.errors import InputError, first_line, missing_extra, show
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.experiment import Experiment
from adapterbench.hub import PIPELINE_FILE, index_file
from adapterbench.jsonfile import read_object
from adapterbench.schema.events import Load, Report
from adapterbench.schema.generation import Prompt
from adapterbench.worker.devices import Device
from adapterbench.worker.timing.turns import Request, Requests, StepCallbacks, in_turns

# The only stage, which is one whole call of the pipeline.
CALL = "call"
# The arms' latents are compared on at most this many of the user's prompts.
_MOST_LATENTS = 4
# The images are never shown, and the checker is no part of making them.
_LEFT_OUT = ("safety_checker", "feature_extractor")


class TextToImage(Workload):
    """The arms are denoisers, which hold the text encoders too if an adapter reaches those."""

    unit = "images"
    stages: ClassVar = {CALL: ("text_encoding", "denoising", "decoding")}
    task_settings = (
        "num_inference_steps",
        "images_per_prompt",
        "guidance_scale",
        "image_size",
        "batch_size",
        "prompts_file",
        "dataset",
    )
    peft_task_types = (None,)
    output = "latents"

    def __init__(self, experiment: Experiment, device: Device) -> None:
        super().__init__(experiment, device)
        require_diffusers()
        for key in ("use_4bit", "use_8bit", "attn_implementation"):
            if experiment.chose(key):
                raise experiment.error(key, "a diffusion pipeline does not take this. Remove it.")
        self._checkpoint = Checkpoint(experiment)
        self.revision = self._checkpoint.revision
        self._pipeline = pipeline = load_pipeline(self._checkpoint, device)
        # This is the name under which the pipeline holds its denoiser.
        self._slot = next((n for n in ("unet", "transformer") if getattr(pipeline, n, None)), "")
        takes = inspect.signature(type(pipeline).__call__).parameters
        if not self._slot or not {"prompt", "callback_on_step_end", "height"} <= takes.keys():
            raise self._checkpoint.error(
                f"is a {type(pipeline).__name__}, which makes no images from text through one "
                "denoiser with a step callback."
            )
        files = [spec for spec in experiment.adapters if spec.single_file]
        keys = (key for shapes in self.saved.of_sound(files) for key in shapes)
        self._encoders = []
        if any(map(OF_A_TEXT_ENCODER.search, keys)):
            parts = pipeline.components.items()
            self._encoders = [n for n, part in parts if part and OF_A_TEXT_ENCODER.search(n)]
        self.model = self._model_of(pipeline)

    def load_model(self, quantized: bool) -> Any:
        return self._model_of(load_pipeline(self._checkpoint, self.device))

    def in_pefts_format(self, spec: AdapterSpec, scratch: Path, report: Report) -> AdapterSpec:
        if not spec.single_file:
            return spec
        return converted(spec, self, self._pipeline, self._slot, scratch, report)

    def keep_only(self, model: nn.Module) -> None:
        self.model = model
        vars(self._pipeline).update(self._parts_of(model))

    def requests(self, models: Sequence[nn.Module], report: Report) -> Requests:
        settings = self.experiment.settings
        requests = Requests()
        given = {
            "num_inference_steps": settings.num_inference_steps,
            "num_images_per_prompt": settings.images_per_prompt,
            "guidance_scale": settings.guidance_scale,
            "height": settings.image_size,
            "width": settings.image_size,
        }
        params = {key: value for key, value in given.items() if value is not None}
        count = settings.batch_size * settings.images_per_prompt
        load = Load(delivers=count, volumes={CALL: count}, params=params)
        for category, prompts in self.experiment.prompts.items():
            if not all(isinstance(prompt, str) for prompt in prompts):
                raise self.experiment.error("dataset", "it holds conversations. Choose plain text.")
            # The pipeline pads every prompt to one length, so all are of one size.
            requests[category] = [
                Request(
                    category=category,
                    index=index,
                    size=1,
                    payload=batch_led_by(prompts, index, settings.batch_size),
                    prompt=Prompt(prompt=str(prompt)),
                    load=load,
                )
                for index, prompt in enumerate(prompts)
            ]
        return requests

    def run(self, model: nn.Module, request: Request, callbacks: StepCallbacks) -> Any:
        def end_step(_pipeline: Any, _step: int, _time: Any, tensors: Any) -> Any:
            callbacks.end_step("denoising")
            return tensors

        started = False

        def end_encoding() -> None:
            nonlocal started
            started = True
            callbacks.end_step("text_encoding")

        try:
            with at_first_call(model, "forward", before=end_encoding):
                images = self._call(model, request, callback_on_step_end=end_step)
        except ValueError as error:
            if started:
                raise
            key = "image_size" if "height" in str(error) else "num_inference_steps"
            problem = f"the pipeline refuses: {first_line(error)}"
            raise self.experiment.error(key, problem) from error
        callbacks.end_step("decoding")
        return images

    def render(self, request: Request, output: Any) -> str:
        colour = "".join(f"{round(mean):02x}" for mean in ImageStat.Stat(output[0]).mean)
        return f"{output[0].width} by {output[0].height} pixels, of mean colour #{colour}"

    def evaluation_inputs(self, requests: Requests) -> list[Request]:
        settings = self.experiment.settings
        count = _MOST_LATENTS if settings.prompts_file or settings.dataset else 1
        return in_turns(requests)[:count]

    def predict(self, model: nn.Module, example: Request) -> Tensor:
        latents: Tensor = self._call(model, example, output_type="latent")
        return latents.flatten(1)

    def _model_of(self, pipeline: Any) -> nn.Module:
        """Returns a copy of the denoiser, which holds any text encoders that an adapter reaches."""
        model: nn.Module = shared_copy(getattr(pipeline, self._slot))
        for name in self._encoders:
            model.add_module(name, shared_copy(getattr(pipeline, name)))
        return model

    def _parts_of(self, model: nn.Module) -> dict[str, nn.Module]:
        """Returns an arm's denoiser and text encoders, by their names in the pipeline."""
        encoders = {name: getattr(unwrapped(model), name) for name in self._encoders}
        return {self._slot: model, **encoders}

    def _call(self, model: nn.Module, request: Request, **arguments: Any) -> Any:
        # A pipeline and its scheduler keep the state of a call, and the arms' calls overlap.
        pipeline = copy.copy(self._pipeline)
        vars(pipeline).update(self._parts_of(model), scheduler=copy.deepcopy(pipeline.scheduler))
        noise = torch.Generator().manual_seed(self.experiment.settings.seed + request.index)
        return pipeline(
            prompt=request.payload, generator=noise, **request.load.params, **arguments
        )[0]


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
