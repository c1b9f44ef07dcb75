"""Loads a transformers model from its checkpoint, and explains why when that fails.

`InMemory` stands in for the checkpoint of a model that the user has loaded already.
"""

import copy
import traceback
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer

from adapterbench.engines.transformers.arms.quantizer import quantization_config
from adapterbench.engines.transformers.arms.sharing import shared_copy
from adapterbench.engines.transformers.hub_kernels import hub_kernels_in_transformers
from adapterbench.errors import InputError, first_line, is_out_of_memory, show
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.implied import infer_task
from adapterbench.experiment.sources import base_setting
from adapterbench.hub import explain_refusal, hub_errors, model_config, resolve_revision
from adapterbench.worker.devices import Device

# A quantized model takes roughly this many bytes for each of its parameters.
_BYTES_IN_4BIT = 0.6
_BYTES_IN_8BIT = 1.1
_LOADING_ERRORS: tuple[type[Exception], ...] = (
    ValueError,
    KeyError,
    ImportError,
    SafetensorError,
    *hub_errors(),
)
# The attribute of a processor that holds what each of these classes would load.
_PARTS = {
    "AutoTokenizer": "tokenizer",
    "AutoImageProcessor": "image_processor",
    "AutoFeatureExtractor": "feature_extractor",
}


def open_checkpoint(experiment: Experiment) -> "Checkpoint":
    return experiment.checkpoint or Checkpoint(experiment)


class Checkpoint:
    """A model's files, pinned to one commit so that all of them come from the same one."""

    lacking: Sequence[str] = ()
    """The weights of the model last loaded that are random, since the files have none for them."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        with self.explained():
            self.revision = resolve_revision(experiment.model, experiment.settings.revision)

    def load(self, auto_class: Any, **arguments: Any) -> Any:
        """Calls `auto_class.from_pretrained` on these files, and explains a failure."""
        with self.explained(), _without_adapters(), self._hub_kernels():
            return auto_class.from_pretrained(
                self.experiment.model,
                revision=self.revision,
                trust_remote_code=self.experiment.trust_remote_code,
                **arguments,
            )

    def load_model(
        self,
        auto_class: Any,
        device: Device,
        quantized: bool,
        config: Any = None,
        may_lack: Sequence[str] = (),
    ) -> Any:
        """Loads the model onto the device, or builds it with random weights if it needs no others.

        `may_lack` names modules that get random weights if the checkpoint has none that fit.
        """
        settings = self.experiment.settings
        config = config or self.load(AutoConfig)
        dtype = self._dtype(auto_class, config, device)
        arguments = {"dtype": dtype, **self._attention(config, device)}
        if quantized and device.has_values:
            # transformers quantizes only the weights that it loads.
            unquantized = [f".*{name}" for name in may_lack] or None
            arguments["quantization_config"] = quantization_config(settings, dtype, unquantized)
        if settings.quantized and getattr(config, "quantization_config", None):
            raise self.error(
                "is quantized already. Turn use_4bit and use_8bit off, or name the original."
            )
        if settings.untrained or not device.has_values:
            return self._random_model(auto_class, config, arguments, device)
        if quantized:
            bytes_each = _BYTES_IN_4BIT if settings.use_4bit else _BYTES_IN_8BIT
        else:
            bytes_each = dtype.itemsize
        device.make_room(
            lambda: int(bytes_each * self.skeleton(auto_class, config).num_parameters())
        )
        arguments |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
        arguments |= {"use_kernels": settings.use_kernels, **device.placement()}
        torch.manual_seed(settings.seed)
        model, loading = self.load(auto_class, config=config, **arguments)
        unread = [*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])]
        self.lacking = sorted(unread)
        missing = sorted(key for key in unread if not any(f"{name}." in key for name in may_lack))
        if missing:
            raise self.error(
                f"lacks {len(missing)} of the weights that {settings.task} needs, such as "
                f"{missing[0]}. Choose a checkpoint for that task."
            )
        if any(tensor.device.type != device.kind for tensor in model.parameters()):
            raise self.error(
                f"does not fit on the {device.kind} devices. Use use_4bit or a smaller model."
            )
        return model

    def skeleton(self, auto_class: Any, config: Any) -> Any:
        """Returns the model's modules and shapes, with no memory behind them."""
        trust = self.experiment.trust_remote_code
        with self.explained(), torch.device("meta"):
            return auto_class.from_config(copy.deepcopy(config), trust_remote_code=trust)

    def error(self, problem: str) -> InputError:
        """Returns an error about the base, which names the setting that chose it."""
        key, name = base_setting(self.experiment.settings)
        return self.experiment.error(key, f"{show(name, 200)} {problem}")

    def wrong_task(self, problem: str | None = None) -> InputError:
        task = self.experiment.settings.task
        found = infer_task(model_config(self.experiment.model, self.revision))
        if found and found.task != task:
            other = f"set task to {show(found.task)}"
        else:
            other = "another task"
        problem = problem or f"is not a model for {task}"
        return self.error(f"{problem}. Choose one that is, or {other}.")

    def _dtype(self, auto_class: Any, config: Any, device: Device) -> Any:
        settings = self.experiment.settings
        if settings.dtype != "auto":
            return getattr(torch, settings.dtype)
        # Most CPUs emulate half precision, several times slower than float32.
        if device.kind == "cpu":
            return torch.float32
        dtype = config.dtype
        if not dtype and device.has_values and not settings.untrained:
            dtype = self.load(auto_class, config=config, dtype="auto", device_map="meta").dtype
        return device.native(dtype or torch.float32)

    def _hub_kernels(self) -> AbstractContextManager[object]:
        return hub_kernels_in_transformers(self.experiment.settings.use_kernels)

    def _random_model(
        self, auto_class: Any, config: Any, arguments: dict[str, Any], device: Device
    ) -> Any:
        first = device.first()
        plain = {key: value for key, value in arguments.items() if key != "quantization_config"}
        trust = self.experiment.trust_remote_code
        torch.manual_seed(self.experiment.settings.seed)
        with self.explained(), self._hub_kernels():
            with torch.device(first):
                model = auto_class.from_config(config, trust_remote_code=trust, **plain)
            if plain != arguments:
                # transformers quantizes only what it loads.
                weights = {"state_dict": model.state_dict(), "use_kernels": False}
                model = type(model).from_pretrained(
                    None, config=config, device_map=first, **weights, **arguments
                )
            if self.experiment.settings.use_kernels and device.has_values:
                model.eval().set_use_kernels(True)
        return model

    def _attention(self, config: Any, device: Device) -> dict[str, Any]:
        """Checks that the attention kernel may be used, and returns the arguments that choose it.

        transformers downloads and imports a kernel that it lacks, or one that is named as a repo.
        """
        wanted = self.experiment.settings.attn_implementation
        name = str(getattr(config, "_attn_implementation", None)) if wanted == "auto" else wanted
        if not device.has_values and "/" not in name:
            # Which kernels there are depends on the machine that will run it.
            return {"attn_implementation": "eager" if name == "eager" else None}
        lacking = "flash" in name and (device.kind == "cpu" or not find_spec("flash_attn"))
        if wanted != "auto" and lacking:
            raise self.experiment.error(
                "attn_implementation",
                f'{show(name)} needs a GPU and `pip install flash-attn`. Or use "sdpa".',
            )
        if ("/" in name or lacking) and not self.experiment.trust_remote_code:
            raise self.error(
                f"asks for the code in {show(name)}. Pass --trust-remote-code, or set "
                "attn_implementation."
            )
        return {} if wanted == "auto" else {"attn_implementation": wanted}

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turns a failure to load into an error that says what the user can do about it."""
        try:
            yield
        except _LOADING_ERRORS as error:
            raise self._explain(error) from error
        except RuntimeError as error:
            # When transformers fails to quantize a weight, its exception leaves out the cause.
            # That is still in a local variable of the frame that raised it.
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            causes = getattr(frame.f_locals.get("loading_info"), "conversion_errors", {})
            if any(is_out_of_memory(RuntimeError(cause)) for cause in causes.values()):
                raise MemoryError("while the weights were being converted") from error
            raise

    def _explain(self, error: BaseException) -> InputError:
        settings = self.experiment.settings
        about_attention = "attention" in str(error).lower() and not isinstance(error, OSError)
        if settings.attn_implementation != "auto" and about_attention:
            return self.experiment.error("attn_implementation", first_line(error))
        if "trust_remote_code" in str(error):
            return self.error("runs code of its own. If you trust it, pass --trust-remote-code.")
        if "Unrecognized configuration class" in str(error):
            return self.wrong_task()
        return self.error(explain_refusal(error, "model", self.experiment.model, settings.revision))


@contextmanager
def _without_adapters() -> Iterator[None]:
    """Stops transformers from attaching an adapter that lies beside the model.

    transformers has no switch for that.
    """
    with (
        patch("transformers.models.auto.auto_factory.find_adapter_config_file", return_value=None),
        patch("transformers.integrations.peft.find_adapter_config_file", return_value=None),
    ):
        yield


class InMemory(Checkpoint):
    """Hands out copies of a loaded base and its processor, in place of loading files."""

    def __init__(self, experiment: Experiment, base: Any, processor: Any) -> None:
        self.experiment = experiment
        self.revision = getattr(base.config, "_commit_hash", None)
        self._base = base
        # A tokenizer keeps the padding and truncation of its last call, so this uses a copy.
        self._processor = copy.deepcopy(processor)

    def load(self, auto_class: Any, **arguments: Any) -> Any:
        if auto_class is AutoConfig:
            config = copy.deepcopy(self._base.config)
            config.architectures = [type(self._base).__name__]
            return config
        part = _PARTS.get(auto_class.__name__, "")
        found = getattr(self._processor, part, self._processor)
        is_tokenizer = hasattr(found, "encode")
        wants_tokenizer = auto_class is AutoTokenizer
        if found is None or is_tokenizer != wants_tokenizer:
            raise InputError(
                f"tokenizer: {self.experiment.settings.task} needs the model's "
                f"{part.replace('_', ' ') or 'processor'}. Pass that, or a processor that holds it."
            )
        return found

    def load_model(
        self,
        auto_class: Any,
        device: Device,
        quantized: bool,
        config: Any = None,
        may_lack: Sequence[str] = (),
    ) -> Any:
        return shared_copy(self._base)
