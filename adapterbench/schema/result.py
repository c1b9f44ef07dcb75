"""The result format. Times are seconds, memory is MiB, and what was not measured is None.

Fields stand in the order of the file. `docs/results.md` says what each one means.
"""

from enum import StrEnum
from typing import Any, Literal

from pydantic import Field

from adapterbench.schema.commands import (
    Bisection,
    Calibration,
    Comparison,
    Explanation,
    Fit,
    Serving,
    Shipping,
    Training,
    Versions,
)
from adapterbench.schema.concurrency import Enabling, HighestRate, UnderLoad
from adapterbench.schema.generation import GenerationInfo
from adapterbench.schema.sections import Hardware, Overhead, Section
from adapterbench.schema.verification import Verification

SCHEMA_VERSION = 1


class BenchmarkStatus(StrEnum):
    SUCCESS = "success"
    FAILED = "failed"
    CANCELLED = "cancelled"
    RUNNING = "running"


class Git(Section):
    branch: str | None = None
    commit: str | None = None
    dirty: bool | None = None


class Sweep(Section):
    experiment: str
    point: dict[str, Any]


class RunInfo(Section):
    experiment_name: str | None = None
    command: str = Field("run", pattern="^[a-z]+$")
    folder: str | None = None
    status: BenchmarkStatus
    error: str | None = None
    stage: str | None = None
    warnings: list[str] = []
    timestamp: str | None = None
    duration: float | None = None
    git: Git = Git()
    overridden: bool | None = None
    overridden_settings: list[str] | None = None
    overridden_adapter_fields: list[str] = []
    longer: int = 1
    """The N of --longer. `benchmark_config` holds the limits with this factor in them."""
    private_text: bool | None = None
    """Whether the prompts come from a file that git does not track."""
    keeps_text: bool = False
    """Whether --keep-text lets that text into the saved result."""
    sweep: Sweep | None = None
    fingerprint: str | None = None
    identity: dict[str, str | None] | None = None
    hardware: Hardware = Hardware()
    peft_config: dict[str, Any] | None = None
    benchmark_config: dict[str, Any] | None = None

    @property
    def overrides_the_adapter(self) -> bool:
        """Whether the command line changed or replaced the folder's adapter."""
        replaced = {"adapter_id", "gguf_adapter"}.intersection(self.overridden_settings or ())
        return bool(replaced or self.overridden_adapter_fields)

    @property
    def unswept_name(self) -> str | None:
        return self.sweep.experiment if self.sweep else self.experiment_name


class Parameters(Section):
    base_params: int | None = None
    trainable_params: int | None = None
    total_params: int | None = None
    param_ratio: float | None = None


class ModelSize(Section):
    base_model_size_mb: float | None = None
    adapter_size_mb: float | None = None
    base_model_bytes: int | None = None
    adapter_bytes: int | None = None


class EngineInfo(Section):
    name: str
    version: str | None = None
    flags: list[str] | None = None
    """The flags with which the run started vLLM. The value of any key is hidden."""


class ModelFacts(Section):
    engine: EngineInfo | None = None
    model_id: str | None = None
    model_revision: str | None = None
    base_weights: Literal["pretrained", "random"] | None = None
    adapter_weights: Literal["trained", "fresh"] | None = None
    adapter_revision: str | None = None
    attn_implementation: str | None = None
    parameters: Parameters = Parameters()
    model_size: ModelSize = ModelSize()
    base_dtypes: list[str] | None = None
    adapter_dtypes: list[str] | None = None
    adapted_modules: list[str] | None = None


class MetaInfo(ModelFacts):
    package_info: dict[str, str | None] = {}
    system_info: dict[str, str | None] = {}


class Result(Section):
    schema_version: int = SCHEMA_VERSION
    headline: dict[str, Overhead] = Field(default_factory=dict)
    run_info: RunInfo
    explanation: Explanation | None = None
    serving: Serving | None = None
    comparison: Comparison | None = None
    shipping: Shipping | None = None
    calibration: Calibration | None = None
    versions: Versions | None = None
    bisection: Bisection | None = None
    training: Training | None = None
    fit: Fit | None = None
    verification: Verification | None = None
    concurrency: list[UnderLoad] | None = None
    highest_rates: list[HighestRate] | None = None
    enabling_lora: Enabling | None = None
    generation_info: GenerationInfo = GenerationInfo()
    meta_info: MetaInfo = MetaInfo()

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")
