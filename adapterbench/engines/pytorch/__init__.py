"""transformers and PEFT in the worker's own process. Its passes are those that studies build on."""

from adapterbench.experiment.engines import Engine

ENGINE = Engine(
    job="adapterbench.worker.passes:measure",
    idle=("gguf_type", "mixed_adapters", "lora_off", "request_timeout_s"),
)
