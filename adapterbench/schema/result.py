"""The result format. Times are seconds, memory is MiB, and what was not measured is None.

Fields stand in the order of the file. `docs/results.md` says what each one means.
"""

import os
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PrivateAttr

from adapterbench.files import write_atomically
from adapterbench.schema.encode import encode
from adapterbench.schema.explanation import Explanation, Serving
from adapterbench.schema.sections import Interval, OutputDifference, Overhead, Section
from adapterbench.storage.routing import file_stem, is_official, result_folder, store

SCHEMA_VERSION = 1

Output = Literal["tokens", "labels", "embeddings", "latents"]
EnergySource = Literal["measured", "estimated"]
Command = Literal["run", "explain", "serving"]


class BenchmarkStatus(StrEnum):
    SUCCESS = "success"
    FAILED = "failed"
    CANCELLED = "cancelled"
    RUNNING = "running"


class Percentiles(Section):
    p50: float
    p90: float
    p99: float


class Phase(Overhead):
    time: float | None = None
    steps: int | None = None


class ArmFigures(Overhead):
    prefill: Overhead | None = None
    decode: Overhead | None = None
    phases: dict[str, Phase] = {}
    total_time: float | None = None
    time_to_first_token: float | None = None
    time_per_output_token: float | None = None
    time_per_output_token_percentiles: Percentiles | None = None
    language_model_time: float | None = None
    tokens_per_second: float | None = None
    decode_tokens_per_second: float | None = None
    samples_per_second: float | None = None
    images_per_second: float | None = None
    peak_ram_memory_mb: float | None = None
    peak_accelerator_memory_mb: float | None = None
    peak_accelerator_reserved_mb: float | None = None


class Compilation(Section):
    time: float
    graphs: int
    graph_breaks: int
    graph_break_reasons: list[str] = []


class ArmResult(ArmFigures):
    skipped: str | None = None
    size_mb: float | None = None
    size_bytes: int | None = None
    compile: Compilation | None = None
    by_category: dict[str, ArmFigures] = {}


class Quality(OutputDifference):
    perplexity: float | None = None
    compared: Output = "tokens"
    tokens: int | None = None
    samples: int | None = None
    against_adapter: OutputDifference | None = None


class Metrics(Section):
    inference_overhead_pct: float | None = None
    inference_overhead_ci_pct: Interval | None = None
    inference_time: float | None = None
    base_inference_time: float | None = None
    time_per_token: float | None = None
    generated_tokens: float | None = None


class RunTimes(Section):
    inference_time: float | None = None
    generated_tokens: int | None = None
    time_per_token: float | None = None
    order: int | None = None
    step_times: dict[str, dict[str, list[float]]] = {}
    slice_times: dict[str, dict[str, list[list[float]]]] | None = None


class Prompt(Section):
    prompt: str | None = None
    image: str | None = None
    prompt_tokens: int | None = None
    cut_from_tokens: int | None = None
    padded_tokens: int | None = None


class Sample(Prompt):
    inference_time: float | None = None
    generated_tokens: float | None = None
    time_per_token: float | None = None
    generated_text: dict[str, str] = {}
    individual_runs: list[RunTimes] = []


class Category(Section):
    metrics: Metrics = Metrics()
    generation_params: dict[str, Any] = {}
    samples: list[Sample] = []


class MemoryLog(Section):
    stage: str
    ram_mb: float
    accelerator_allocated_mb: float | None = None
    accelerator_reserved_mb: float | None = None


class Memory(Section):
    peak_ram_memory_mb: float | None = None
    peak_accelerator_memory_mb: float | None = None
    process_peak_ram_memory_mb: float | None = None
    memory_logs: list[MemoryLog] = []


class Sampling(Section):
    generations: int
    timed_s: float
    stopped_by: str | None = None
    precision_reached: bool | None = None


class Amount(Section):
    joules: float | None = None
    kwh: float | None = None


class Consumption(Amount):
    """Of one run. The figures are None where there is a reason."""

    source: EnergySource | None = None
    reason: str | None = None
    per_kwh: float | None = None
    by_component: dict[str, Amount] = {}


class ArmEnergy(Consumption, Overhead):
    pass


class Energy(Section):
    source: EnergySource | None = None
    reason: str | None = None
    rounds: int | None = None
    arms: dict[str, ArmEnergy] = {}


class Stage(Section):
    arm: str | None = None
    time: float | None = None
    volume: float | None = None
    unit: str | None = None
    throughput: float | None = None
    peak_ram_memory_mb: float | None = None
    peak_accelerator_memory_mb: float | None = None
    energy: Consumption | None = None


class GenerationInfo(Section):
    overall: Metrics = Metrics()
    unit: str = "tokens"
    sampling: Sampling | None = None
    arms: dict[str, ArmResult] = {}
    quality: dict[str, Quality] | None = None
    energy: Energy | None = None
    stages: dict[str, Stage] = {}
    memory: Memory = Memory()
    by_category: dict[str, Category] = {}


class Git(Section):
    branch: str | None = None
    commit: str | None = None
    dirty: bool | None = None


class Hardware(Section):
    num_accelerators: int | None = None
    accelerator_type: str | None = None
    cuda_version: str | None = None
    pytorch_version: str | None = None
    device: str | None = None
    accelerator_memory_mb: float | None = None
    cpu_model: str | None = None
    cpu_count: int | None = None
    num_threads: int | None = None
    ram_mb: float | None = None


class Sweep(Section):
    experiment: str
    point: dict[str, Any]


class RunInfo(Section):
    experiment_name: str | None = None
    command: Command = "run"
    status: BenchmarkStatus
    error: str | None = None
    stage: str | None = None
    warnings: list[str] = []
    timestamp: str | None = None
    duration: float | None = None
    git: Git = Git()
    overridden: bool | None = None
    sweep: Sweep | None = None
    fingerprint: str | None = None
    hardware: Hardware = Hardware()
    peft_config: dict[str, Any] | None = None
    benchmark_config: dict[str, Any] | None = None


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


class ModelFacts(Section):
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


class ModelInfo(ModelFacts):
    """What the worker learns from the loaded models."""

    peft_config: dict[str, Any] | None = None


class MetaInfo(ModelFacts):
    package_info: dict[str, str | None] = {}
    system_info: dict[str, str | None] = {}


class BenchmarkResult(Section):
    schema_version: int = SCHEMA_VERSION
    headline: dict[str, Overhead] = Field(default_factory=dict)
    run_info: RunInfo
    explanation: Explanation | None = None
    serving: Serving | None = None
    generation_info: GenerationInfo = GenerationInfo()
    meta_info: MetaInfo = MetaInfo()

    _root: Path | None = PrivateAttr(None)

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def save(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Writes to `path`, or else to the folder that the branch and the status choose."""
        text = encode(self.to_dict())
        if path is not None:
            write_atomically(Path(path), text)
            return Path(path)
        run = self.run_info
        official = is_official(run.git.branch, run.overridden)
        name = file_stem(Path(run.experiment_name or "result").name, run.command)
        if run.status is BenchmarkStatus.RUNNING:
            name += ".running"
        folder = (self._root or Path.cwd()) / result_folder(run.status, official)
        return store(folder / f"{name}.json", text)
