"""Runs the arms with transformers and PEFT in the worker's process. Studies build on its passes."""

from adapterbench.experiment.engines import Engine

ENGINE = Engine(
    job="adapterbench.worker.passes:measure",
    idle=("gguf_type", "mixed_adapters", "lora_off", "request_timeout_s"),
)
