"""A running OpenAI-compatible server that the user names, such as vLLM or SGLang."""

from adapterbench.experiment.engines import IDLE_IN_A_SERVER, REFUSED_BY_A_SERVER, Engine

_LOCAL_SERVER_SETTINGS = (
    "gguf_type",
    "gguf_model",
    "gguf_adapter",
    "mixed_adapters",
    "lora_off",
    "device",
    "num_threads",
    "random_weights",
)

ENGINE = Engine(
    job=f"{__name__}.deployment:measure",
    served=True,
    remote=True,
    idle=(*IDLE_IN_A_SERVER, *_LOCAL_SERVER_SETTINGS),
    refused=REFUSED_BY_A_SERVER,
)
