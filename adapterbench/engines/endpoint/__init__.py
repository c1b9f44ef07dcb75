"""A running OpenAI-compatible server that the user names, such as vLLM or SGLang.

The worker starts at `deployment.py`, which finds the arms in the server.
`engines/servers/openai.py` speaks the API, and knows how the kinds of server differ.
"""

import os
from pathlib import Path

from adapterbench.engines.servers import ServerEngine
from adapterbench.experiment.adapter import AdapterSpec, read_adapter
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.sources import Sources
from adapterbench.experiment.suite import ADAPTER_FILE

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


class EndpointEngine(ServerEngine):
    """The models are loaded elsewhere, so a folder gives prompts, settings and a reference."""

    job = f"{__name__}.deployment:measure"
    idle = (*ServerEngine.idle, *_LOCAL_SERVER_SETTINGS)

    def choose_adapter(self, folder: Path, sources: Sources) -> tuple[AdapterSpec, list[str]]:
        settings = sources.settings
        needs_tokenizer = settings.prompt_tokens or settings.chat_template or settings.dataset
        if needs_tokenizer and os.path.lexists(folder / ADAPTER_FILE):
            own = read_adapter(folder, [sources.root, folder])
            if own.weights:
                # A checkpoint says whose tokenizer must shape the prompts.
                return own, []
        return AdapterSpec(source="--adapter-name", config={"peft_type": "LORA"}, weights=None), []

    def allows_a_dry_run(self, experiment: Experiment) -> bool:
        return False


ENGINE = EndpointEngine()
