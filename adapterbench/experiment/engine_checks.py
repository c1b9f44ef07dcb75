"""Checks an experiment's settings and adapter against what its engine can do."""

from collections.abc import Iterator

from adapterbench.errors import InputError, raise_all, show
from adapterbench.experiment.experiment import Experiment

_SERVER_SETTINGS = ("gguf_model", "gguf_adapter", "concurrency", "request_rate")


def check_engine(experiment: Experiment) -> list[str]:
    """Returns warnings for settings that the engine ignores. Raises for those it cannot obey."""
    raise_all(_errors(experiment))
    idle = list(experiment.engine.idle)
    if experiment.gguf_model:
        idle.append("gguf_type")
    problem = f"has no effect with the engine {show(experiment.settings.engine)}. Remove it."
    return [str(experiment.error(key, problem)) for key in idle if experiment.chose(key)]


def _errors(experiment: Experiment) -> Iterator[InputError]:
    settings = experiment.settings
    engine = experiment.engine
    cannot = f"the engine {show(settings.engine)} does not take this."
    for key in filter(experiment.chose, engine.refused):
        yield experiment.error(key, f"{cannot} {engine.refused[key]}")
    if engine.served:
        for category, params in settings.category_generation_params.items():
            for key in params.model_dump(exclude_none=True).keys() - {"max_new_tokens"}:
                where = f"category_generation_params.{category}.{key}"
                yield experiment.error(where, f"{cannot} It decodes greedily.")
    else:
        for key in filter(experiment.chose, _SERVER_SETTINGS):
            yield experiment.error(key, 'needs a server. Set engine to "llama.cpp".')
    if experiment.adapter:
        yield from engine.check_adapter(experiment.adapter)
