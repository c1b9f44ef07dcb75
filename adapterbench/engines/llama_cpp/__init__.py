"""A llama-server that the run starts itself, with the base and its LoRAs as GGUF files.

This file checks the settings and the adapter. The worker starts at `deployment.py`, which gets the
files from `conversion.py`, the cards from `placement.py` and the server from `server.py`.
`gguf_files.py` and `gguf_vocabulary.py` write the format.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from adapterbench.engines.servers import ServerEngine, beyond_a_plain_lora
from adapterbench.errors import InputError
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.sources import Sources
from adapterbench.experiment.suite import ADAPTER_FILE
from adapterbench.files import label

# With any of these fields, a LoRA is more than the product of two matrices added to a layer.
_BEYOND_LORA = (
    "use_dora",
    "lora_bias",
    "modules_to_save",
    "trainable_token_indices",
    "target_parameters",
    "layer_replication",
    "alora_invocation_tokens",
    "use_qalora",
)


def beyond_llama_cpp(spec: AdapterSpec, key: str, what: str) -> InputError:
    """Returns the error for an adapter feature that llama.cpp cannot run."""
    return spec.error(
        key,
        f"llama.cpp cannot run {what} unmerged, only a plain LoRA. Measure it in transformers, or "
        "merge it into the base, where it costs nothing.",
    )


def check_adapter(spec: AdapterSpec) -> Iterator[InputError]:
    return beyond_a_plain_lora(spec, _BEYOND_LORA, beyond_llama_cpp)


def _gguf_file(sources: Sources, key: str) -> Path:
    """Returns the GGUF file that a setting names."""
    named = sources.existing_file(key)
    with suppress(OSError), named.path.open("rb") as file:
        if file.read(4) == b"GGUF" and named.path.suffix == ".gguf":
            return named.path
    raise InputError(f"{named.place} is no .gguf file that can be read. Download it again.")


class LlamaCppEngine(ServerEngine):
    job = f"{__name__}.deployment:measure"
    label = "llama.cpp"

    def choose_adapter(
        self, folder: Path, sources: Sources
    ) -> tuple[AdapterSpec, list[str]] | None:
        if sources.settings.gguf_adapter is None:
            return None
        file = _gguf_file(sources, "gguf_adapter")
        warnings = []
        if os.path.lexists(folder / ADAPTER_FILE):
            warnings.append(f"gguf_adapter replaces {label(folder / ADAPTER_FILE)}.")
        if sources.settings.adapter_id:
            warnings.append("gguf_adapter replaces adapter_id.")
        return AdapterSpec(source=label(file), config={"peft_type": "LORA"}, weights=file), warnings

    def prepare(self, experiment: Experiment, sources: Sources) -> Experiment:
        if sources.settings.gguf_model:
            experiment = replace(experiment, gguf_model=_gguf_file(sources, "gguf_model"))
        return super().prepare(experiment, sources)

    def errors(self, experiment: Experiment) -> Iterator[InputError]:
        yield from super().errors(experiment)
        if experiment.adapter:
            yield from check_adapter(experiment.adapter)

    def idle_settings(self, experiment: Experiment) -> Sequence[str]:
        return [*self.idle, "gguf_type"] if experiment.gguf_model else self.idle

    def allows_a_dry_run(self, experiment: Experiment) -> bool:
        # Only the server can tell whether a GGUF adapter fits.
        return not experiment.settings.gguf_adapter


ENGINE = LlamaCppEngine()
