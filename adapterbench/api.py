"""`adapterbench.run`, `adapterbench.compare` and `adapterbench.measure`."""

import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from adapterbench.errors import InputError
from adapterbench.experiment import Experiment, load_one
from adapterbench.experiment.layers import Layer
from adapterbench.experiment.prompts import PromptSet, checked_prompts
from adapterbench.result import BenchmarkResult
from adapterbench.runner import run_experiment
from adapterbench.runner.saving import Outcome
from adapterbench.storage.naming import with_result_name
from adapterbench.studies.compare.study import STUDY as COMPARE
from adapterbench.views.progress import ProgressView

PathLike = str | os.PathLike[str]


def run(path: PathLike, **overrides: Any) -> BenchmarkResult:
    """Measures one experiment, saves its result and returns it.

    Overrides are settings, and work like `--set`. Bad input raises `InputError`. A run that fails
    returns a result with that status. Ctrl-C saves what there is, then raises KeyboardInterrupt.
    """
    experiment = with_result_name(load_one(path, _layers(overrides)))
    return _result_of(experiment, run_experiment(experiment))


def compare(paths: Iterable[PathLike], **overrides: Any) -> BenchmarkResult:
    """Times several adapters of one base in one lockstep. Otherwise it is like `run`.

    >>> found = compare(["out/lora", "out/dora"], dataset="eval.jsonl").comparison
    >>> found.advice, found.candidates[1].change_pct
    """
    if isinstance(paths, str | os.PathLike):
        paths = [paths]
    experiment = COMPARE.plan(_layers(overrides), False, [os.fspath(path) for path in paths])
    return _result_of(experiment, COMPARE.run(experiment, lambda event: None, False))


def measure(
    model: Any,
    tokenizer: Any = None,
    prompts: str | Iterable[str] | Mapping[str, Iterable[str]] | None = None,
    **settings: Any,
) -> BenchmarkResult:
    """Measures a PeftModel that is in memory, and leaves it as it was. Nothing is saved.

    `tokenizer` is the processor for a model of images or audio. Otherwise it is like `run`.

    >>> print(measure(model, tokenizer, prompts=["How do tides work?"], time_budget_s=20))
    """
    from adapterbench.worker.in_memory import conduct, experiment_of

    given = Layer("settings", _as_json(settings))
    experiment = experiment_of(model, tokenizer, _by_category(prompts), given)
    with ProgressView.of(experiment, plain=False) as progress:
        return _result_of(experiment, run_experiment(experiment, progress, job=conduct, save=False))


def _by_category(prompts: Any) -> PromptSet | None:
    if prompts is None:
        return None
    given = prompts if isinstance(prompts, Mapping) else {"prompts": prompts}
    several = (name for name, texts in given.items() if isinstance(texts, Iterable))
    lists = {n: [given[n]] if isinstance(given[n], str) else list(given[n]) for n in several}
    return checked_prompts({str(name): lists.get(name, given[name]) for name in given}, "prompts")


def _layers(overrides: dict[str, Any]) -> list[Layer]:
    return [Layer("overrides", _as_json(overrides))] if overrides else []


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _result_of(experiment: Experiment, outcome: Outcome) -> BenchmarkResult:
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
