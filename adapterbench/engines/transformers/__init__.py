"""Runs the models with transformers and PEFT, in the worker's own process.

`tasks/` loads a base and runs it, `arms/` builds the arms (the models under comparison) from it,
and `passes/` measures them. Start at `passes.measure`, which is the job of a run.

`dry_run.py` serves `check`, and `in_memory.py` serves `adapterbench.measure`. The other files are
helpers of the three folders. This one holds what the parent process asks of the engine.
The studies (the commands beyond a plain run) build on all three folders.
"""

from collections.abc import Iterator, Sequence
from functools import cache

from adapterbench.errors import InputError
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.arms import ADAPTER, NEED_AN_ADAPTER
from adapterbench.experiment.engine import Engine
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.implied import Implied, implied_task
from adapterbench.experiment.sources import Sources
from adapterbench.files import digest
from adapterbench.hub import model_config
from adapterbench.settings.config import BenchmarkConfig
from adapterbench.settings.layers import Layer

_SERVER_SETTINGS = ("gguf_model", "gguf_adapter", "concurrency", "request_rate")
_LARGE_PARAMETERS = 10**9


class TransformersEngine(Engine):
    job = f"{__name__}.passes:measure"
    idle = ("gguf_type", "mixed_adapters", "lora_off", "request_timeout_s")

    def supports(self, feature: str) -> bool:
        return True

    def implied_task(
        self, adapter: AdapterSpec | None, given: Sequence[Layer], sources: Sources
    ) -> Implied:
        return implied_task(adapter, given, sources)

    def prepare(self, experiment: Experiment, sources: Sources) -> Experiment:
        if experiment.settings.pairing == "run":
            return experiment.with_long_budget()
        return experiment

    def errors(self, experiment: Experiment) -> Iterator[InputError]:
        for key in filter(experiment.chose, _SERVER_SETTINGS):
            yield experiment.error(key, 'needs a server. Set engine to "llama.cpp" or "vllm".')

    def can_reuse_results(self) -> bool:
        return True

    def group_key(self, experiment: Experiment) -> str | None:
        if not _may_share_a_worker(experiment):
            return None
        of_the_adapter = set(BenchmarkConfig.with_role("of the adapter"))
        shared = experiment.settings.model_dump(exclude=of_the_adapter)
        texts = [experiment.prompts, experiment.general_text]
        pacing = [experiment.is_timed_by_need, experiment.was_given("time_budget_s")]
        return digest([shared, experiment.model, str(experiment.root), texts, pacing])


def _may_share_a_worker(experiment: Experiment) -> bool:
    """Says whether the experiment may join a group, whose adapters share one loaded base."""
    settings = experiment.settings
    adapter = experiment.adapter
    # Trained weights may bring a tokenizer or a vocabulary, and other tasks a head.
    if not adapter or adapter.trained or settings.task not in ("text-generation", "seq2seq"):
        return False
    # An adapter that names "language_model" has a multimodal base loaded whole, and not as text.
    if adapter.config.get("layer_replication") or "language_model" in str(adapter.config):
        return False
    if settings.torch_compile:
        return False
    if experiment.examples or settings.energy != "off":
        return False
    has_usual_arms = ADAPTER in settings.arms and set(settings.arms) <= set(NEED_AN_ADAPTER)
    return has_usual_arms and not _is_large(experiment.model, settings.revision)


@cache
def _is_large(model: str, revision: str | None) -> bool:
    """Returns whether the base is too large for a group, by an estimate of its parameters.

    Each merged arm may copy the whole base, and a group's copies would then outgrow the memory.
    """
    config = model_config(model, revision)
    width = config.get("hidden_size")
    depth = config.get("num_hidden_layers")
    if not (isinstance(width, int) and isinstance(depth, int)):
        return False
    # A transformer layer has about 12 * width**2 parameters.
    return 12 * width**2 * depth > _LARGE_PARAMETERS


ENGINE = TransformersEngine()
