"""A result's `generation_info`: the figures by arm, category and stage."""

from typing import Any, Literal

from adapterbench.schema.sections import (
    BetweenRuns,
    EstimatedOverhead,
    OutputDifference,
    Overhead,
    Scores,
    Section,
)
from adapterbench.schema.verification import Verification
from adapterbench.stats.change import Interval

OutputKind = Literal["tokens", "labels", "embeddings", "latents"]

EnergySource = Literal["measured", "estimated"]


class Percentiles(Section):
    p50: float
    p90: float
    p99: float


class Phase(EstimatedOverhead):
    time: float | None = None
    steps: int | None = None


class ArmFigures(EstimatedOverhead):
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


class AdapterInfo(Section):
    weights: Literal["trained", "fresh"]
    revision: str | None = None
    trainable_params: int
    added_params: int
    size_mb: float
    size_bytes: int
    checksum: str | None = None
    dtypes: list[str] = []
    modules: list[str] = []
    peft_config: dict[str, Any] = {}


class StepCounts(Section):
    operators: int = 0
    flops: int = 0
    allocated_bytes: int = 0


class ArmResult(ArmFigures):
    skipped: str | None = None
    variant_of: str | None = None
    generations: int | None = None
    size_mb: float | None = None
    size_bytes: int | None = None
    compile: Compilation | None = None
    verification: Verification | None = None
    """In a server, whether that applies the adapter as PEFT does."""
    adapter: AdapterInfo | None = None
    counts: dict[str, StepCounts] | None = None
    by_category: dict[str, ArmFigures] = {}

    def does_the_work_of(self, other: "ArmResult") -> bool:
        """Returns whether both were counted to run the same operators, FLOPs and allocations."""
        return bool(self.counts) and self.counts == other.counts


class Answers(Section):
    """The tokens in each example's answer, and each arm's loss summed over those tokens."""

    rows: list[str] | None = None
    tokens: list[int]
    losses: dict[str, list[float]]


class WrongAnswer(Section):
    prompt: str
    expected: str
    given: str


class Matches(Section):
    """Each arm's marks, and how they were made. A list has an entry for each of `rows`."""

    examples: str
    """A hash, by which two results are known to have been asked the same."""
    rows: list[str] | None = None
    """A hash of each row."""
    rule: str | None = None
    """It is None in a result from before there were rules, whose marks were made in another way."""
    accepts_several: bool = False
    answer_pattern: str | None = None
    answer_max_tokens: int | None = None
    scorer: str | None = None
    scorer_version: str | None = None
    correct: dict[str, list[int]]
    scores: dict[str, list[float]] = {}
    reworded: dict[str, list[int]] = {}
    """A 1 for each row that the arm answers in words of its own, which the loss leaves out."""
    valid_json: dict[str, float] = {}
    fields: dict[str, dict[str, float]] = {}
    tokens: dict[str, float] = {}
    cut_off: dict[str, int] = {}
    scorer_failures: dict[str, int] = {}
    wrong: dict[str, list[WrongAnswer]] = {}


class Quality(Scores, OutputDifference):
    perplexity: float | None = None
    compared: OutputKind = "tokens"
    tokens: int | None = None
    samples: int | None = None
    against_adapter: OutputDifference | None = None

    @property
    def is_not_finite(self) -> bool:
        """Whether the arm's outputs were compared with the base's, and were not numbers."""
        return not self.is_finite and bool(self.tokens or self.samples)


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
    waits: dict[str, dict[str, list[tuple[int, float]]]] | None = None


class Prompt(Section):
    prompt: str | None = None
    prompt_hash: str | None = None
    """It stands in for a prompt that is kept private."""
    image: str | None = None
    audio: str | None = None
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
    method: Literal["own process", "subtraction"] | None = None
    ram_resolution_mb: float | None = None
    memory_logs: list[MemoryLog] = []


class Sampling(Section):
    generations: int
    timed_s: float
    undisturbed: float | None = None
    stopped_by: str | None = None
    precision_reached: bool | None = None
    shared_with: list[str] = []
    between_runs: BetweenRuns | None = None


class Amount(Section):
    joules: float | None = None
    kwh: float | None = None


class Consumption(Amount):
    """The energy of one run. Where it is not known, the figures are None and `reason` says why."""

    source: EnergySource | None = None
    reason: str | None = None
    per_kwh: float | None = None
    by_component: dict[str, Amount] = {}


class ArmEnergy(Consumption, EstimatedOverhead):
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
    subject: str | None = "adapter"
    """The arm that `overall`, `memory` and `meta_info` describe: PEFT's format knows only one."""
    unit: str = "tokens"
    sampling: Sampling | None = None
    arms: dict[str, ArmResult] = {}
    quality: dict[str, Quality] | None = None
    rows_to_score: int | None = None
    """How many rows of the data were to be scored, if any."""
    answered_share: float | None = None
    """The share of the data's rows that have an answer, if it has a column for one."""
    answers: Answers | None = None
    matches: Matches | None = None
    energy: Energy | None = None
    stages: dict[str, Stage] = {}
    memory: Memory = Memory()
    by_category: dict[str, Category] = {}

    def quality_of(self, arm: str) -> Quality:
        """Returns an arm's quality figures, which are all None if it has none."""
        return (self.quality or {}).get(arm, Quality())
