"""`adapterbench.run`, `adapterbench.compare` and `adapterbench.measure`."""

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from adapterbench.commands.compare.command import STUDY as COMPARE
from adapterbench.data.prompts import PromptSet, checked_prompts
from adapterbench.errors import InputError
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.loading import load_one
from adapterbench.result import BenchmarkResult
from adapterbench.runner import run_experiment
from adapterbench.runner.saving import Outcome
from adapterbench.settings.layers import Layer
from adapterbench.settings.scoring import ScorerFunction, ScoringOptions
from adapterbench.storage.naming import with_result_name
from adapterbench.views.progress import ProgressView

PathLike = str | os.PathLike[str]


def run(
    path: PathLike,
    *,
    scorer: ScorerFunction | None = None,
    save_outputs: PathLike | None = None,
    keep_text: bool = False,
    **overrides: Any,
) -> BenchmarkResult:
    """Measures one experiment, saves its result and returns it.

    Overrides are settings, and work like `--set`. Bad input raises `InputError`. A run that fails
    returns a result with that status. Ctrl-C saves what there is, then raises KeyboardInterrupt.
    `scorer`, `save_outputs` and `keep_text` work like the options of those names.
    """
    experiment = with_result_name(load_one(path, _layers(overrides)))
    experiment = experiment.scored_with(ScoringOptions.of(scorer, save_outputs))
    experiment = replace(experiment, keeps_text=keep_text)
    return _result_of(experiment, run_experiment(experiment))


def compare(
    paths: Iterable[PathLike],
    *,
    scorer: ScorerFunction | None = None,
    save_outputs: PathLike | None = None,
    keep_text: bool = False,
    answers_only: bool = False,
    **overrides: Any,
) -> BenchmarkResult:
    """Times several adapters of one base in one lockstep. Otherwise it is like `run`.

    >>> found = compare(["out/lora", "out/dora"], dataset="eval.jsonl").comparison
    >>> found.advice, found.candidates[1].change_pct
    """
    if isinstance(paths, str | os.PathLike):
        paths = [paths]
    experiment = COMPARE.plan(
        _layers(overrides),
        trust_remote_code=False,
        paths=[os.fspath(path) for path in paths],
        scorer=scorer,
        save_outputs=save_outputs,
        answers_only=answers_only,
    )
    experiment = replace(experiment, keeps_text=keep_text)
    outcome = COMPARE.run(experiment, progress=lambda event: None, verbose=False)
    return _result_of(experiment, outcome)


def measure(
    model: Any,
    tokenizer: Any = None,
    prompts: str | Iterable[str] | Mapping[str, Iterable[str]] | None = None,
    *,
    scorer: ScorerFunction | None = None,
    save_outputs: PathLike | None = None,
    keep_text: bool = False,
    **settings: Any,
) -> BenchmarkResult:
    """Measures a PeftModel that is in memory, and leaves it as it was. Nothing is saved.

    `tokenizer` is the processor for a model of images or audio. `prompts` is a text, a list, or
    lists by category. Otherwise it is like `run`, but a setting that says how to load a model is an
    error.

    Only copies run, which share the model's memory. The merged one needs a copy of the weights that
    the adapter touches, and `arms=["adapter"]` leaves it out. Your hooks are timed too. Peak memory
    is found in your own process, whose high-water marks are reset. The base must not be offloaded.
    """
    from adapterbench.engines.transformers.in_memory import conduct, experiment_of

    given = Layer("settings", _as_json(settings))
    experiment = experiment_of(model, tokenizer, _by_category(prompts), given)
    experiment = experiment.scored_with(ScoringOptions.of(scorer, save_outputs))
    experiment = replace(experiment, keeps_text=keep_text)
    stages = {"load_model": "reading your model"}
    with ProgressView.of(experiment, plain=False, stages=stages) as progress:
        return _result_of(experiment, run_experiment(experiment, progress, job=conduct, save=False))


def _by_category(prompts: Any) -> PromptSet | None:
    """Returns checked prompts by category, from one prompt, several, or a mapping of either."""
    if prompts is None:
        return None
    given = prompts if isinstance(prompts, Mapping) else {"prompts": prompts}
    categories: dict[str, Any] = {}
    for name, texts in given.items():
        if isinstance(texts, str):
            categories[str(name)] = [texts]
        elif isinstance(texts, Iterable):
            categories[str(name)] = list(texts)
        else:
            # `checked_prompts` says what is wrong with this value.
            categories[str(name)] = texts
    return checked_prompts(categories, "prompts")


def _layers(overrides: dict[str, Any]) -> list[Layer]:
    return [Layer("overrides", _as_json(overrides))] if overrides else []


def _as_json(value: Any) -> Any:
    """Returns a value as JSON would hold it, with lists for tuples and strings for paths."""
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _result_of(experiment: Experiment, outcome: Outcome) -> BenchmarkResult:
    """Returns a run's result, or raises if the run was interrupted or its input was bad."""
    if outcome.save_error:
        where = f"It is in {outcome.path}." if outcome.path else "Call save(path) on it."
        warnings.warn(
            f"The result could not be saved ({outcome.save_error}). {where}", stacklevel=3
        )
    if outcome.interrupted:
        raise KeyboardInterrupt
    if outcome.bad_input:
        raise InputError(outcome.result.run_info.error)
    return BenchmarkResult.of(outcome.result, experiment.root)
