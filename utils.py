"""The helper API of a clone. The scripts of PEFT's text generation benchmark run on it as they are.

They time the base and the adapter apart, so their results carry a warning and no interval. With a
CPU-only build of torch, PEFT's `run_base.py` saves its result and then fails in its own summary.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from adapterbench.commands import view_of
from adapterbench.experiment.loading import load_one
from adapterbench.experiment.sources import Sources
from adapterbench.files import MIB
from adapterbench.result import BenchmarkResult as AnyResult
from adapterbench.schema.generation import Category, MemoryLog
from adapterbench.schema.result import BenchmarkStatus, MetaInfo, RunInfo
from adapterbench.schema.sections import Section
from adapterbench.settings import config
from adapterbench.settings.values import GenerationParams
from adapterbench.storage.provenance import describe_packages, describe_system, git_state
from adapterbench.storage.routing import destination
from adapterbench.views.summary import summary_text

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

_UNPAIRED = "The base and the adapter were timed apart, so the overhead can be off by 10 points."
_suites: dict[str, Path] = {}
"""By the name of each experiment that was validated."""


class _GenerationParams(GenerationParams):
    def get(self, key: str, default: Any = None) -> Any:
        return self.model_dump(exclude_none=True).get(key, default)


class BenchmarkConfig(config.BenchmarkConfig):
    """The settings, as attributes."""

    category_generation_params: dict[str, _GenerationParams]  # type: ignore[assignment]


class _OfAnyResult(type(AnyResult)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, AnyResult)


class BenchmarkResult(AnyResult, metaclass=_OfAnyResult):
    """Any result is an instance. Given a name, a status and a model, it is one to fill in."""

    _by_hand: bool = False

    def __init__(
        self,
        experiment_name: str | None = None,
        status: BenchmarkStatus | None = None,
        model_id: str | None = None,
        **sections: Any,
    ) -> None:
        if status is None:
            super().__init__(**sections)
            return
        from adapterbench.worker.devices import open_device

        root = _suites.get(experiment_name or "", Path.cwd())
        run = RunInfo(
            timestamp=datetime.now(UTC).isoformat(timespec="seconds"),
            command="run",
            experiment_name=experiment_name,
            status=status,
            warnings=[_UNPAIRED],
            git=git_state(root),
            hardware=open_device("auto", None).describe(),
        )
        meta = MetaInfo(
            model_id=model_id, package_info=describe_packages(), system_info=describe_system()
        )
        super().__init__(run_info=run, meta_info=meta, **sections)
        self._root, self._by_hand = root, True

    @property
    def status(self) -> BenchmarkStatus:
        return self.run_info.status

    @status.setter
    def status(self, status: BenchmarkStatus) -> None:
        self.run_info.status = BenchmarkStatus(status)

    def add_memory_log(
        self,
        stage: str,
        ram_mb: float,
        accelerator_allocated_mb: float,
        accelerator_reserved_mb: float,
    ) -> None:
        log = MemoryLog(stage=stage, ram_mb=ram_mb)
        log.accelerator_allocated_mb = accelerator_allocated_mb
        log.accelerator_reserved_mb = accelerator_reserved_mb
        self.generation_info.memory.memory_logs.append(log)

    def update_meta_info(
        self,
        param_counts: Mapping[str, Any],
        size_info: Mapping[str, Any],
        package_info: Mapping[str, Any] | None = None,
    ) -> None:
        _update(self.meta_info.parameters, param_counts)
        _update(self.meta_info.model_size, size_info)
        self.meta_info.package_info.update(package_info or {})

    def add_metrics_for_category(
        self, category: str, metrics: Mapping[str, Any], individual_samples: Sequence[Any] = ()
    ) -> None:
        info, given = (
            self.generation_info,
            {"metrics": metrics, "samples": individual_samples or []},
        )
        info.by_category[category] = Category.model_validate(given)
        for key in metrics:
            values = [each.metrics.get(key) for each in info.by_category.values()]
            if all(isinstance(value, int | float) for value in values):
                setattr(info.overall, key, fmean(values))

    def update_generation_info(
        self,
        memory_data: Mapping[str, Any] | None = None,
        performance_metrics: Mapping[str, Any] | None = None,
    ) -> None:
        _update(self.generation_info.memory, memory_data or {})
        _update(self.generation_info, performance_metrics or {})

    def update_run_info(
        self,
        duration: float,
        status: BenchmarkStatus,
        error: str | None = None,
        peft_config: dict[str, Any] | None = None,
        benchmark_config: dict[str, Any] | None = None,
    ) -> None:
        self.run_info.duration, self.status, self.run_info.error = duration, status, error
        self.run_info.peft_config, self.run_info.benchmark_config = peft_config, benchmark_config

    def save(self, path: str | os.PathLike[str] | None = None) -> Path:
        saved = super().save(path)
        if self._root and path is None and self.status is not BenchmarkStatus.RUNNING:
            running = self.run_info.model_copy(update={"status": BenchmarkStatus.RUNNING})
            destination(running, self._root).unlink(missing_ok=True)
        return saved


def _update(section: Section, values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        setattr(section, key, value)


def validate_experiment_path(path: str | os.PathLike[str]) -> tuple[str, BenchmarkConfig]:
    """The experiment's name and its merged settings. Raises `InputError` for a bad folder."""
    experiment = load_one(path)
    _suites[experiment.name], values = experiment.root, experiment.settings.to_dict()
    if not experiment.settings.dataset:
        sources = Sources(experiment.settings, experiment.layers, experiment.root)
        values["prompts_file"] = str(sources.prompts_file())
    return experiment.name, BenchmarkConfig.from_dict(values)


def get_peft_branch() -> str | None:
    """The branch that routes results from the working directory; None without one."""
    return git_state(Path.cwd()).branch


def get_model_size_mb(model: "nn.Module") -> float:
    """MiB in the model's tensors. Tied weights count once, and packed ones as they are stored."""
    from adapterbench.engines.transformers.tensors import size_in_bytes, tensors_of

    return size_in_bytes(tensors_of(model)) / MIB


def get_memory_usage() -> tuple[float, float, float]:
    """MiB of RAM, and of accelerator memory allocated and reserved (0.0 with no accelerator)."""
    from adapterbench.engines.transformers.passes.highwater import read
    from adapterbench.worker.devices import select_device

    now = read(select_device("auto"))
    return now.ram / MIB, (now.allocated or 0) / MIB, (now.reserved or 0) / MIB


def init_accelerator() -> tuple[float, float]:
    """Empties the accelerator's cache and resets its peak. Returns MiB allocated and reserved."""
    from adapterbench.worker.devices import select_device

    select_device("auto").reset_peak()
    return get_memory_usage()[1:]


def log_results(name: str, result: AnyResult, print_fn: Callable[[str], object] = print) -> None:
    """Prints the summary screen, a line at a time. A result that was filled in is saved too."""
    saved = result.save() if getattr(result, "_by_hand", False) else None
    for line in summary_text(name, result, view_of(result), detailed=True).splitlines():
        print_fn(line)
    if saved:
        print_fn(f"Saved:   {saved}")
