"""A llama-server that the run starts itself, with the base and its LoRAs as GGUF files."""

from collections.abc import Iterator

from adapterbench.errors import InputError
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.engines import IDLE_IN_A_SERVER, REFUSED_BY_A_SERVER, Engine
from adapterbench.experiment.methods import INITS_THAT_SPLIT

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


def _check_adapter(spec: AdapterSpec) -> Iterator[InputError]:
    if spec.method != "LORA":
        yield beyond_llama_cpp(spec, "peft_type", spec.method)
        return
    for key in filter(spec.config.get, _BEYOND_LORA):
        yield beyond_llama_cpp(spec, key, "DoRA" if key == "use_dora" else f"a LoRA with {key}")
    if spec.config.get("bias") not in (None, "none"):
        yield beyond_llama_cpp(spec, "bias", "trained biases")
    if str(spec.config.get("init_lora_weights")).startswith(INITS_THAT_SPLIT):
        yield beyond_llama_cpp(spec, "init_lora_weights", "a LoRA that changes its base")


ENGINE = Engine(
    job=f"{__name__}.deployment:measure",
    served=True,
    reads_gguf=True,
    label="llama.cpp",
    idle=IDLE_IN_A_SERVER,
    refused=REFUSED_BY_A_SERVER,
    check_adapter=_check_adapter,
)
