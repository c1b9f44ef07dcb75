"""The work of `adapterbench.measure`: an ordinary run, in the process that holds the model."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from adapterbench.data.prompts import PromptSet
from adapterbench.engines.transformers.arms.in_memory import active_adapter_of, base_of
from adapterbench.engines.transformers.arms.peft_config import plain
from adapterbench.engines.transformers.passes import measure
from adapterbench.engines.transformers.tasks.pretrained import InMemory
from adapterbench.errors import InputError, raise_all
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.implied import infer_task
from adapterbench.experiment.loading import load_in_memory
from adapterbench.experiment.methods import INITS_THAT_SPLIT
from adapterbench.files import MIB
from adapterbench.schema.events import Failure, Note, Report
from adapterbench.settings.layers import Layer
from adapterbench.worker.devices import select_device
from adapterbench.worker.main import failure_of

# These say how a model is loaded or served, so they cannot apply to one that is in memory.
_LOADING_SETTINGS = (
    "model_id",
    "revision",
    "adapter_id",
    "adapter_revision",
    "adapter",
    "dtype",
    "device",
    "use_4bit",
    "use_8bit",
    "bnb_4bit_quant_type",
    "bnb_4bit_use_double_quant",
    "bnb_4bit_compute_dtype",
    "random_weights",
    "compose",
    "autocast_adapter_dtype",
    "attn_implementation",
    "use_kernels",
    "engine",
    "gguf_type",
    "gguf_model",
    "gguf_adapter",
    "concurrency",
    "request_rate",
    "traffic_s",
    "latency_target",
    "mixed_adapters",
    "popularity_skew",
    "lora_off",
    "request_timeout_s",
)


def experiment_of(
    model: Any, processor: Any, prompts: PromptSet | None, given: Layer
) -> Experiment:
    """Returns the experiment that measures a loaded PEFT model with the `given` settings."""
    raise_all(_unusable_settings(given, prompts))
    adapted = active_adapter_of(model)
    base = base_of(adapted)
    config = plain(adapted.active_peft_config.to_dict())
    if not hasattr(base, "generation_config") and not hasattr(base, "main_input_name"):
        raise InputError(f"model: its base, a {type(base).__name__}, is no transformers model.")
    adapter = AdapterSpec(
        source="the model's peft_config", config=config, weights=None, in_memory=adapted
    )
    layers = [Layer("the model", _settings_of(base)), given]
    notes = []
    model_config = base.config.to_dict() | {"architectures": [type(base).__name__]}
    found = infer_task(model_config, takes_images=bool(given.values.get("images")))
    if found and "task" not in given.values:
        layers.insert(0, found.layer)
        notes.append(f"{found} Set task to choose.")
    if str(config.get("init_lora_weights")).startswith(INITS_THAT_SPLIT):
        notes.append(
            "This initialisation moved part of the base into the adapter. The times stand, but "
            "the output is compared with what is left of the base."
        )
    name = "--".join([adapter.method.lower(), *adapted.active_adapters])
    experiment = load_in_memory(name, adapter, layers, prompts)
    experiment = replace(experiment, warnings=[*notes, *experiment.warnings])
    return replace(experiment, checkpoint=InMemory(experiment, base, processor))


def conduct(experiment: Experiment, report: Report, verbose: bool) -> Failure | None:
    """Measures the experiment in this process, and returns the failure if there is one."""
    try:
        with _restoring_rng_and_threads(experiment.settings.device):
            _say_that_the_peak_is_reset(experiment.settings.device, report)
            measure(experiment, report)
    except Exception as error:
        if not isinstance(error, InputError):
            traceback.print_exc()
        return failure_of(error)
    return None


def _say_that_the_peak_is_reset(device: str, report: Report) -> None:
    """Warns that measuring resets the allocator's high-water mark.

    An arm's peak is read from that mark. There is only one, and it cannot be put back.
    """
    if peak := select_device(device).peak():
        allocated, _ = peak
        report(
            Note(
                f"Measuring reset torch's peak memory statistics on {device}. Until then, "
                f"max_memory_allocated() was {allocated / MIB:,.1f} MiB."
            )
        )


def _unusable_settings(given: Layer, prompts: PromptSet | None) -> Iterator[InputError]:
    for key, value in given.values.items():
        if key in _LOADING_SETTINGS or (key == "arms" and "unquantized" in str(value)):
            yield InputError(f"{key}: the model is loaded already. Load it that way, or use run().")
        elif key == "timeout_s":
            yield InputError("timeout_s: your own process cannot be killed. Use time_budget_s.")
        elif key in ("prompts_file", "dataset") and value and prompts:
            yield InputError(f"prompts, {key}: both are given. Keep one.")


def _settings_of(base: Any) -> dict[str, Any]:
    """Returns the settings that describe how this base was loaded."""
    devices = {parameter.device for parameter in base.parameters()}
    kind = base.device.type
    dtype = str(base.dtype).removeprefix("torch.")
    settings = {
        "model_id": base.name_or_path or type(base).__name__,
        "device": str(base.device) if len(devices) == 1 and kind != "mps" else kind,
        "dtype": dtype if dtype in ("float32", "float16", "bfloat16") else "auto",
        "use_4bit": getattr(base, "is_loaded_in_4bit", False),
        "use_8bit": getattr(base, "is_loaded_in_8bit", False),
        "use_kernels": getattr(base, "use_kernels", False) and kind != "cpu",
    }
    if settings["use_4bit"]:
        quantization = base.config.quantization_config.to_dict()
        settings |= {
            key: quantization[key] for key in _LOADING_SETTINGS if key.startswith("bnb_4bit")
        }
    return settings


@contextmanager
def _restoring_rng_and_threads(device: str) -> Iterator[None]:
    """Lets training go on with the random numbers and the threads that it would have had."""
    kind = device.partition(":")[0]
    threads = torch.get_num_threads()
    cards = range(getattr(torch, kind).device_count()) if kind != "cpu" else ()
    try:
        with torch.random.fork_rng(cards, device_type=kind):
            yield
    finally:
        torch.set_num_threads(threads)
