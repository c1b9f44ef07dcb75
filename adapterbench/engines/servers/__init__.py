"""What all engines share that run the models in a server.

Such an engine makes a `Deployment` (`interface.py`) and hands it to `measure_in_server`
(`passes.py`), which is the place to start. That runs `proof.py` and `verification.py`, times the
arms, and then runs `answers.py`, `load.py` (a number of clients) and `rates.py` (a rate of
arrivals, with `schedule.py` and `traffic.py`).

`process.py` starts a server. `prompts.py` makes the requests, `openai.py` and `served.py` word them
in OpenAI's API, and `client.py` sends them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from adapterbench.errors import InputError, show
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.engine import Engine
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.methods import INITS_THAT_SPLIT
from adapterbench.experiment.sources import Sources

_REFUSED = {
    "task": "A server only generates text.",
    "batch_size": "Use concurrency.",
    "num_beams": "Remove it.",
    "torch_compile": "Remove it.",
    "use_4bit": "Name a base that is quantized already.",
    "use_8bit": "Name a base that is quantized already.",
}
"""The settings that no server can obey, each with what to do instead."""


def beyond_a_plain_lora(
    spec: AdapterSpec,
    fields: Sequence[str],
    refusal: Callable[[AdapterSpec, str, str], InputError],
) -> Iterator[InputError]:
    """Yields the server's `refusal` for another method, and for each of `fields` that is set."""
    if spec.method != "LORA":
        yield refusal(spec, "peft_type", spec.method)
        return
    for key in filter(spec.config.get, fields):
        yield refusal(spec, key, "DoRA" if key == "use_dora" else f"a LoRA with {key}")
    if spec.config.get("bias") not in (None, "none"):
        yield refusal(spec, "bias", "trained biases")
    if str(spec.config.get("init_lora_weights")).startswith(INITS_THAT_SPLIT):
        yield refusal(spec, "init_lora_weights", "a LoRA that changes its base")


class ServerEngine(Engine):
    """An engine whose models are in a server, where they cannot be merged, trained or inspected."""

    idle: Sequence[str] = (
        "dtype",
        "autocast_adapter_dtype",
        "attn_implementation",
        "cache_implementation",
        "use_kernels",
        "energy",
        "images",
        "audio",
        "batch_sizes",
        "general_text",
    )

    def prepare(self, experiment: Experiment, sources: Sources) -> Experiment:
        why = "it would need a second server, and each process has a speed of its own"
        experiment = replace(experiment, why_no_forms=why)
        if experiment.settings.request_rate:
            # The time is then spent on those rates.
            return experiment
        return experiment.with_long_budget()

    def errors(self, experiment: Experiment) -> Iterator[InputError]:
        settings = experiment.settings
        cannot = f"the engine {show(settings.engine)} does not take this."
        for key in filter(experiment.chose, _REFUSED):
            yield experiment.error(key, f"{cannot} {_REFUSED[key]}")
        for category, params in settings.category_generation_params.items():
            for key in params.model_dump(exclude_none=True).keys() - {"max_new_tokens"}:
                where = f"category_generation_params.{category}.{key}"
                yield experiment.error(where, f"{cannot} It decodes greedily.")
