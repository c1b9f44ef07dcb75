"""The helper API, for scripts written against PEFT's text generation benchmark."""

from adapterbench.experiment.settings import BenchmarkConfig
from adapterbench.helpers import (
    get_memory_usage,
    get_model_size_mb,
    get_peft_branch,
    init_accelerator,
    log_results,
    validate_experiment_path,
)
from adapterbench.schema.result import BenchmarkResult, BenchmarkStatus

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
