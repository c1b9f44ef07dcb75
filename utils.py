"""The helper API, for scripts written against PEFT's text generation benchmark."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from adapterbench.experiment import load_one
from adapterbench.experiment.settings import BenchmarkConfig
from adapterbench.files import MIB
from adapterbench.schema.result import BenchmarkResult
from adapterbench.schema.run import BenchmarkStatus
from adapterbench.storage.provenance import git_state
from adapterbench.studies import view_of
from adapterbench.views.terminal import summary_text

if TYPE_CHECKING:
    from torch import nn

__all__ = [
    "BenchmarkConfig",
    "BenchmarkResult",
    "BenchmarkStatus",
    "get_memory_usage",
    "get_model_size_mb",
    "get_peft_branch",
    "init_accelerator",
    "log_results",
    "validate_experiment_path",
]


def validate_experiment_path(path: str | os.PathLike[str]) -> tuple[str, BenchmarkConfig]:
    """The experiment's name and its merged settings. Raises `InputError` for a bad folder."""
    experiment = load_one(path)
    return experiment.name, experiment.settings


def get_peft_branch() -> str | None:
    """The branch that routes results from the working directory; None without one."""
    return git_state(Path.cwd()).branch


def get_model_size_mb(model: "nn.Module") -> float:
    """MiB in the model's tensors. Tied weights count once, and packed ones as they are stored."""
    from adapterbench.worker.tensors import size_in_bytes, tensors_of

    return size_in_bytes(tensors_of(model)) / MIB


def get_memory_usage() -> tuple[float, float, float]:
    """MiB of RAM, and of accelerator memory allocated and reserved (0.0 with no accelerator)."""
    from adapterbench.worker.devices import select_device
    from adapterbench.worker.passes.highwater import read

    now = read(select_device("auto"))
    return now.ram / MIB, (now.allocated or 0) / MIB, (now.reserved or 0) / MIB


def init_accelerator() -> tuple[float, float]:
    """Empties the accelerator's cache and resets its peak. Returns MiB allocated and reserved."""
    from adapterbench.worker.devices import select_device

    select_device("auto").reset_peak()
    return get_memory_usage()[1:]


def log_results(
    name: str, result: BenchmarkResult, print_fn: Callable[[str], object] = print
) -> None:
    """Prints the summary screen, a line at a time."""
    for line in summary_text(name, result, view_of(result)).splitlines():
        print_fn(line)
