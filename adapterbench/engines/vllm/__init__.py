"""The user's own vLLM, which the run starts and stops. vLLM is no dependency of this package.

This file checks the settings and the adapter's config. The worker starts at `deployment.py`, which
gets each adapter's folder from `adapters.py`, the flags from `flags.py` and the server from
`server.py`.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from adapterbench.engines.servers import ServerEngine, beyond_a_plain_lora
from adapterbench.errors import InputError
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.experiment import Experiment

RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""The values that --max-lora-rank takes. vLLM pads every adapter to that rank."""
# vLLM refuses a LoRA with any of these fields, or would run it as a plain one.
_BEYOND_VLLM = (
    "use_dora",
    "lora_bias",
    "modules_to_save",
    "trainable_token_indices",
    "layer_replication",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
)


def beyond_vllm(spec: AdapterSpec, key: str, what: str) -> InputError:
    """Returns the error for an adapter that vLLM cannot run, with the forms that it could."""
    forms = "the form merged"
    if key in ("peft_type", "use_dora"):
        forms += ", or lora, which is a plain LoRA that comes close to it"
    return spec.error(
        key,
        f"vLLM cannot run {what} unmerged. It can run {forms}. `ship --set engine=vllm` builds "
        "and measures what it can run.",
    )


def check_adapter(spec: AdapterSpec) -> Iterator[InputError]:
    yield from beyond_a_plain_lora(spec, _BEYOND_VLLM, beyond_vllm)
    if spec.method == "LORA" and highest_rank(spec.config) > RANKS[-1]:
        yield beyond_vllm(spec, "r", f"a rank above {RANKS[-1]}")


def highest_rank(config: Mapping[str, Any]) -> int:
    ranks = [config.get("r") or 8, *(config.get("rank_pattern") or {}).values()]
    return max(rank for rank in ranks if isinstance(rank, int))


class VllmEngine(ServerEngine):
    job = f"{__name__}.deployment:measure"
    label = "vLLM"
    idle = (
        *(key for key in ServerEngine.idle if key != "dtype"),
        "gguf_type",
        "gguf_model",
        "gguf_adapter",
        "num_threads",
    )

    def errors(self, experiment: Experiment) -> Iterator[InputError]:
        yield from super().errors(experiment)
        if experiment.adapter:
            yield from check_adapter(experiment.adapter)


ENGINE = VllmEngine()
