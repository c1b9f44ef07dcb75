"""Which settings and adapters each engine can run."""

from collections.abc import Iterator

from adapterbench.errors import InputError, raise_all, show
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.methods import INITS_THAT_SPLIT

_OF_LLAMA_CPP = ("gguf_type", "gguf_model", "gguf_adapter", "mixed_adapters")
_OF_TRANSFORMERS = (
    *("dtype", "autocast_adapter_dtype", "attn_implementation", "cache_implementation"),
    *("use_kernels", "energy", "images", "audio", "batch_sizes"),
)
_IDLE = {
    "transformers": ("gguf_type", "mixed_adapters", "request_timeout_s"),
    "llama.cpp": _OF_TRANSFORMERS,
    "endpoint": (*_OF_TRANSFORMERS, *_OF_LLAMA_CPP, "device", "num_threads", "random_weights"),
}
_NOT_IN_A_SERVER = {
    "task": "A server only generates text.",
    "batch_size": "Use concurrency.",
    "num_beams": "Remove it.",
    "torch_compile": "Remove it.",
    "use_4bit": "Name a quantized file in gguf_model.",
    "use_8bit": 'Use gguf_type "q8_0".',
}
# Fields with which a LoRA is more than the product of two matrices added to a layer.
_BEYOND_LORA = (
    *("use_dora", "lora_bias", "modules_to_save", "trainable_token_indices", "target_parameters"),
    *("layer_replication", "alora_invocation_tokens", "use_qalora"),
)


def check_engine(experiment: Experiment) -> list[str]:
    """Warns of settings that its engine has no use for. Raises for those that it cannot obey."""
    raise_all(_errors(experiment))
    engine = experiment.settings.engine
    idle = (*_IDLE[engine], *["gguf_type"] * bool(experiment.gguf_model))
    problem = f"has no effect with the engine {show(engine)}. Remove it."
    return [str(experiment.error(key, problem)) for key in idle if experiment.chose(key)]


def beyond_llama_cpp(spec: AdapterSpec, key: str, what: str) -> InputError:
    return spec.error(
        key,
        f"llama.cpp cannot run {what} unmerged, only a plain LoRA. Measure it in transformers, or "
        "merge it into the base, where it costs nothing.",
    )


def _errors(experiment: Experiment) -> Iterator[InputError]:
    settings = experiment.settings
    if not settings.served:
        for key in filter(experiment.chose, ("gguf_model", "gguf_adapter", "concurrency")):
            yield experiment.error(key, 'needs a server. Set engine to "llama.cpp".')
        return
    cannot = f"the engine {show(settings.engine)} does not take this."
    for key in filter(experiment.chose, _NOT_IN_A_SERVER):
        yield experiment.error(key, f"{cannot} {_NOT_IN_A_SERVER[key]}")
    for category, params in settings.category_generation_params.items():
        for key in params.model_dump(exclude_none=True).keys() - {"max_new_tokens"}:
            where = f"category_generation_params.{category}.{key}"
            yield experiment.error(where, f"{cannot} It decodes greedily.")
    if settings.engine == "llama.cpp" and (spec := experiment.adapter):
        if spec.method != "LORA":
            yield beyond_llama_cpp(spec, "peft_type", spec.method)
            return
        for key in filter(spec.config.get, _BEYOND_LORA):
            yield beyond_llama_cpp(spec, key, "DoRA" if key == "use_dora" else f"a LoRA with {key}")
        if spec.config.get("bias") not in (None, "none"):
            yield beyond_llama_cpp(spec, "bias", "trained biases")
        if str(spec.config.get("init_lora_weights")).startswith(INITS_THAT_SPLIT):
            yield beyond_llama_cpp(spec, "init_lora_weights", "a LoRA that changes its base")
