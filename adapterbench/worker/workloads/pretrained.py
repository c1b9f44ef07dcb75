"""Loads a transformers model, and explains why when that fails."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch
from huggingface_hub import errors
from safetensors import SafetensorError
from transformers import AutoConfig, BitsAndBytesConfig

from adapterbench.errors import InputError, first_line, show
from adapterbench.experiment import Experiment
from adapterbench.experiment.hub import explain_refusal, resolve_revision
from adapterbench.experiment.sources import base_setting
from adapterbench.worker.devices import Device


class Checkpoint:
    """A model's files, pinned to one commit so that all of them come from the same one."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        with self.explained():
            self.revision = resolve_revision(experiment.model, experiment.settings.revision)

    def load(self, auto_class: Any, **arguments: Any) -> Any:
        with self.explained(), _without_adapters():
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
        """`may_lack` names modules that get random weights if the checkpoint has none."""
        settings = self.experiment.settings
        config = config or self.load(AutoConfig)
        dtype = choose_dtype(settings.dtype, config, device)
        arguments = {"dtype": dtype, **self._attention(config, device)}
        if quantized and device.has_values:
            compute = settings.bnb_4bit_compute_dtype
            arguments["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=settings.use_4bit,
                load_in_8bit=settings.use_8bit,
                # transformers quantizes only the weights that it loads.
                llm_int8_skip_modules=[f".*{name}" for name in may_lack] or None,
                bnb_4bit_quant_type=settings.bnb_4bit_quant_type,
                bnb_4bit_use_double_quant=settings.bnb_4bit_use_double_quant,
                bnb_4bit_compute_dtype=dtype if compute == "auto" else getattr(torch, compute),
            )
        if settings.quantized and getattr(config, "quantization_config", None):
            raise self.error(
                "is quantized already. Turn use_4bit and use_8bit off, or name the original."
            )
        if settings.untrained or not device.has_values:
            return self._random_model(auto_class, config, arguments, device)
        arguments |= {"output_loading_info": True, **device.placement()}
        torch.manual_seed(settings.seed)
        model, loading = self.load(auto_class, config=config, **arguments)
        needed = (k for k in loading["missing_keys"] if not any(f"{n}." in k for n in may_lack))
        if missing := sorted(needed):
            raise self.error(
                f"lacks {len(missing)} of the weights that {settings.task} needs, such as "
                f"{missing[0]}. Choose a checkpoint for that task."
            )
        if any(tensor.device.type != device.kind for tensor in model.parameters()):
            raise self.error(
                f"does not fit on the {device.kind} devices. Use use_4bit or a smaller model."
            )
        return model

    def error(self, problem: str) -> InputError:
        key, name = base_setting(self.experiment.settings)
        return self.experiment.error(key, f"{show(name, 200)} {problem}")

    def _random_model(
        self, auto_class: Any, config: Any, arguments: dict[str, Any], device: Device
    ) -> Any:
        first = device.first()
        plain = {key: value for key, value in arguments.items() if key != "quantization_config"}
        trust = self.experiment.trust_remote_code
        torch.manual_seed(self.experiment.settings.seed)
        with self.explained():
            with torch.device(first):
                model = auto_class.from_config(config, trust_remote_code=trust, **plain)
            if plain == arguments:
                return model
            # transformers quantizes only what it loads.
            return type(model).from_pretrained(
                None, config=config, state_dict=model.state_dict(), device_map=first, **arguments
            )

    def _attention(self, config: Any, device: Device) -> dict[str, str]:
        """transformers downloads and imports a kernel that it lacks, or one named as a repo."""
        wanted = self.experiment.settings.attn_implementation
        name = str(getattr(config, "_attn_implementation", None)) if wanted == "auto" else wanted
        if not device.has_values and "/" not in name:
            # Which kernels there are depends on the machine that will run it.
            return {"attn_implementation": "eager"}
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
        try:
            yield
        except (OSError, ValueError, KeyError, ImportError, SafetensorError, *_HUB_ERRORS) as error:
            raise self._explain(error) from error

    def _explain(self, error: BaseException) -> InputError:
        settings = self.experiment.settings
        about_attention = "attention" in str(error).lower() and not isinstance(error, OSError)
        if settings.attn_implementation != "auto" and about_attention:
            return self.experiment.error("attn_implementation", first_line(error))
        if "trust_remote_code" in str(error):
            return self.error("runs code of its own. If you trust it, pass --trust-remote-code.")
        if "Unrecognized configuration class" in str(error):
            task = self.experiment.settings.task
            return self.error(f"is not a model for {task}. Choose one that is, or another task.")
        return self.error(explain_refusal(error, "model", self.experiment.model, settings.revision))


_HUB_ERRORS = (errors.EntryNotFoundError, errors.RevisionResolutionError)


@contextmanager
def _without_adapters() -> Iterator[None]:
    """transformers would attach an adapter that lies beside the model, and has no switch for it."""
    with (
        patch("transformers.models.auto.auto_factory.find_adapter_config_file", return_value=None),
        patch("transformers.integrations.peft.find_adapter_config_file", return_value=None),
    ):
        yield


def choose_dtype(name: str, config: Any, device: Device) -> Any:
    if name != "auto":
        return getattr(torch, name)
    # Most CPUs emulate half precision, several times slower than float32.
    return (device.kind != "cpu" and getattr(config, "dtype", None)) or torch.float32
