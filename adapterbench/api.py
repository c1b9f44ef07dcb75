"""`adapterbench.run`."""

import os
import warnings
from typing import Any

from adapterbench.errors import InputError
from adapterbench.experiment import load_one
from adapterbench.experiment.layers import Layer
from adapterbench.runner import run_experiment
from adapterbench.schema.result import BenchmarkResult


def run(path: str | os.PathLike[str], **overrides: Any) -> BenchmarkResult:
    """Measures one experiment, saves its result and returns it.

    Overrides are settings, and work like `--set`. Bad input raises `InputError`. A run that fails
    returns a result with that status. Ctrl-C saves what there is, then raises KeyboardInterrupt.
    """
    values = {key: _as_json(value) for key, value in overrides.items()}
    outcome = run_experiment(load_one(path, [Layer("overrides", values)] if values else []))
    if outcome.save_error:
        where = f"It is in {outcome.path}." if outcome.path else "Call save(path) on it."
        warnings.warn(
            f"The result could not be saved ({outcome.save_error}). {where}", stacklevel=2
        )
    if outcome.interrupted:
        raise KeyboardInterrupt
    if outcome.bad_input:
        raise InputError(outcome.result.run_info.error)
    return outcome.result


def _as_json(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return list(value) if isinstance(value, tuple) else value
