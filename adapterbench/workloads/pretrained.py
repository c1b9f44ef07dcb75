"""Loads a transformers model, and explains why when that fails."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import errors, hf_hub_download
from safetensors import SafetensorError
from transformers import AutoConfig, BitsAndBytesConfig

from adapterbench.devices import Device
from adapterbench.errors import InputError, first_line, show
from adapterbench.experiment import Experiment


class Checkpoint:
    """A model's files, pinned to one commit so that all of them come from the same one."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        self.revision = None
        if not os.path.isdir(experiment.model):
            with self._explained():
                wanted = experiment.settings.revision
                config = hf_hub_download(experiment.model, "config.json", revision=wanted)
            self.revision = Path(config).parent.name

    def load(self, auto_class: Any, **arguments: Any) -> Any:
        with self._explained():
            return auto_class.from_pretrained(
                self.experiment.model,
                revision=self.revision,
                trust_remote_code=self.experiment.trust_remote_code,
                **arguments,
            )

    def load_model(self, auto_class: Any, device: Device, quantized: bool) -> Any:
        settings = self.experiment.settings
        config = self.load(AutoConfig)
        self._refuse_hub_kernels(config)
        dtype = _dtype(settings.dtype, config, device)
        if settings.random_weights:
            return self._random_model(auto_class, config, dtype, device)
        arguments = {"dtype": dtype, "output_loading_info": True, **device.placement()}
        if quantized:
            arguments["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=settings.use_4bit,
                load_in_8bit=settings.use_8bit,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_compute_dtype=dtype,
            )
        model, loading = self.load(auto_class, **arguments)
        if missing := sorted(loading["missing_keys"]):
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
        model_id = self.experiment.settings.model_id
        return self.experiment.error("model_id", f"{show(model_id, 200)} {problem}")

    def _random_model(self, auto_class: Any, config: Any, dtype: Any, device: Device) -> Any:
        placement = device.placement()["device_map"]
        trust = self.experiment.trust_remote_code
        torch.manual_seed(self.experiment.settings.seed)
        first = placement[""] if isinstance(placement, dict) else device.kind
        with self._explained(), torch.device(first):
            return auto_class.from_config(config, dtype=dtype, trust_remote_code=trust)

    def _refuse_hub_kernels(self, config: Any) -> None:
        """An attention implementation named like a repository is downloaded and imported."""
        name = str(getattr(config, "_attn_implementation", None))
        if "/" in name and not self.experiment.trust_remote_code:
            raise self.error(f"asks for the code in {show(name)}. Pass --trust-remote-code.")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, KeyError, ImportError, SafetensorError, *_HUB_ERRORS) as error:
            raise self._explain(error) from error

    def _explain(self, error: BaseException) -> InputError:
        causes = [error]
        while (cause := causes[-1].__cause__) and cause not in causes:
            causes.append(cause)

        def caused_by(kind: type) -> bool:
            return any(isinstance(cause, kind) for cause in causes)

        model_id, revision = self.experiment.settings.model_id, self.experiment.settings.revision
        statuses = {getattr(getattr(c, "response", None), "status_code", None) for c in causes}
        if caused_by(errors.GatedRepoError):
            return self.error(
                f"is gated. Accept its terms at https://huggingface.co/{model_id}, then run "
                "`hf auth login` or set HF_TOKEN."
            )
        if caused_by(errors.RevisionNotFoundError):
            return self.experiment.error(
                "revision", f"{model_id} has no {show(revision)}. Name a branch, tag or commit."
            )
        if caused_by(errors.RepositoryNotFoundError) or statuses & {401, 403, 404}:
            at = f" at revision {show(revision)}" if revision else ""
            return self.error(
                f"is neither a folder nor a model that the hub will give you{at}. Check the "
                "spelling; for a private or gated model, run `hf auth login` or set HF_TOKEN."
            )
        if caused_by(errors.LocalEntryNotFoundError):
            return self.error(
                "is not in the cache, and the hub cannot be reached. Check the connection and "
                "HF_HUB_OFFLINE, or give a local folder."
            )
        if "trust_remote_code" in str(error):
            return self.error("runs code of its own. If you trust it, pass --trust-remote-code.")
        if "Unrecognized configuration class" in str(error):
            task = self.experiment.settings.task
            return self.error(f"is not a model for {task}. Choose one that is.")
        return self.error(f"cannot be loaded: {first_line(error)}")


_HUB_ERRORS = (errors.EntryNotFoundError, errors.RevisionResolutionError)


def _dtype(name: str, config: Any, device: Device) -> Any:
    if name != "auto":
        return getattr(torch, name)
    # Most CPUs emulate half precision, several times slower than float32.
    return torch.float32 if device.kind == "cpu" else config.dtype or torch.float32
