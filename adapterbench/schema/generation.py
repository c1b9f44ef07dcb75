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
    """Percentiles of the raw times of decode steps, disturbed ones included."""

    p50: float
    p90: float
    p99: float


class Phase(EstimatedOverhead):
    """One phase of a run, such as `prefill` or `decode`."""

    time: float | None = None
    steps: int | None = None


class ArmFigures(EstimatedOverhead):
    """A model's figures in one category, or overall.

    Overall, times and overheads are means over the categories, and peaks are the highest. So the
    overall overhead is not the ratio of the overall times.
    """

    prefill: Overhead | None = None
    decode: Overhead | None = None
    phases: dict[str, Phase] = {}
    total_time: float | None = None
    """In a category, this over the base's is exactly the overhead.

    A merged model that was only checked has no overhead in the categories that it sat out. Its time
    there is the base's, times the ratio that the check found.
    """
    time_to_first_token: float | None = None
    """It includes any encoder."""
    time_per_output_token: float | None = None
    time_per_output_token_percentiles: Percentiles | None = None
    language_model_time: float | None = None
    """The time of all that follows an encoder."""
    tokens_per_second: float | None = None
    decode_tokens_per_second: float | None = None
    """The rate after the first token."""
    samples_per_second: float | None = None
    images_per_second: float | None = None
    peak_ram_memory_mb: float | None = None
    """The peak of a process that holds only this model, libraries included."""
    peak_accelerator_memory_mb: float | None = None
    peak_accelerator_reserved_mb: float | None = None


class Compilation(Section):
    """What `torch_compile` took for one model."""

    time: float
    graphs: int
    graph_breaks: int
    graph_break_reasons: list[str] = []


class AdapterInfo(Section):
    """An adapter as it was built.

    Prompt learning counts the parameters that are deployed, and not those of its encoder.
    """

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
    """The work of one step of the smallest input. It does not depend on the machine's speed."""

    operators: int = 0
    flops: int = 0
    allocated_bytes: int = 0


class ArmResult(ArmFigures):
    """One model under comparison."""

    skipped: str | None = None
    """Why it has no figures."""
    variant_of: str | None = None
    """For a form such as `merged`: the adapter that it was made from."""
    generations: int | None = None
    """The timed generations that it took part in."""
    size_mb: float | None = None
    """The size of all its tensors."""
    size_bytes: int | None = None
    compile: Compilation | None = None
    verification: Verification | None = None
    """In a server, whether that applies the adapter as PEFT does."""
    adapter: AdapterInfo | None = None
    counts: dict[str, StepCounts] | None = None
    """Its work, by phase."""
    by_category: dict[str, ArmFigures] = {}

    def does_the_work_of(self, other: "ArmResult") -> bool:
        """Returns whether both were counted to run the same operators, FLOPs and allocations."""
        return bool(self.counts) and self.counts == other.counts


class Answers(Section):
    """The tokens in each example's answer, and each arm's loss summed over those tokens."""

    rows: list[str] | None = None
    """A hash of each row."""
    tokens: list[int]
    losses: dict[str, list[float]]


class WrongAnswer(Section):
    """One of a model's first wrong answers, with the end of its prompt."""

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
    """By model, a 1 or a 0 for each row."""
    scores: dict[str, list[float]] = {}
    reworded: dict[str, list[int]] = {}
    """A 1 for each row that the arm answers in words of its own, which the loss leaves out."""
    valid_json: dict[str, float] = {}
    fields: dict[str, dict[str, float]] = {}
    """By model, the share that is right of each JSON field."""
    tokens: dict[str, float] = {}
    """By model, the mean length of an output."""
    cut_off: dict[str, int] = {}
    """By model, how many outputs ran into the token limit."""
    scorer_failures: dict[str, int] = {}
    wrong: dict[str, list[WrongAnswer]] = {}


class Quality(Scores, OutputDifference):
    """A model's scores, and its output against the base's."""

    perplexity: float | None = None
    """The perplexity on the prompts' own tokens.

    An untrained adapter that equals the base on the first input reads no more, and has the base's.
    """
    compared: OutputKind = "tokens"
    """What was compared."""
    tokens: int | None = None
    """On how many tokens it was compared."""
    samples: int | None = None
    against_adapter: OutputDifference | None = None
    """For a form such as `merged`: its output against the adapter's."""

    @property
    def is_not_finite(self) -> bool:
        """Whether the arm's outputs were compared with the base's, and were not numbers."""
        return not self.is_finite and bool(self.tokens or self.samples)


class Metrics(Section):
    """The adapter against the base, under the names of PEFT's benchmark."""

    inference_overhead_pct: float | None = None
    inference_overhead_ci_pct: Interval | None = None
    inference_time: float | None = None
    base_inference_time: float | None = None
    time_per_token: float | None = None
    """The total time over the generated tokens."""
    generated_tokens: float | None = None


class RunTimes(Section):
    """One timed generation."""

    inference_time: float | None = None
    generated_tokens: int | None = None
    time_per_token: float | None = None
    order: int | None = None
    """Its place in the order of all generations."""
    step_times: dict[str, dict[str, list[float]]] = {}
    """The raw seconds, by phase and model. A model that sat it out has none."""
    slice_times: dict[str, dict[str, list[list[float]]]] | None = None
    """The parts of each step, where steps were cut into slices."""
    waits: dict[str, dict[str, list[tuple[int, float]]]] | None = None
    """Each disturbed slice, as its place in the phase and the seconds that it waited."""


class Prompt(Section):
    """One input."""

    prompt: str | None = None
    prompt_hash: str | None = None
    """It stands in for a prompt that is kept private."""
    image: str | None = None
    audio: str | None = None
    prompt_tokens: int | None = None
    cut_from_tokens: int | None = None
    """Its length before it was cut to fit the context."""
    padded_tokens: int | None = None


class Sample(Prompt):
    """A prompt that was timed, with each model's text."""

    inference_time: float | None = None
    generated_tokens: float | None = None
    time_per_token: float | None = None
    generated_text: dict[str, str] = {}
    individual_runs: list[RunTimes] = []


class Category(Section):
    """The figures of one category of inputs."""

    metrics: Metrics = Metrics()
    generation_params: dict[str, Any] = {}
    samples: list[Sample] = []


class MemoryLog(Section):
    """A reading of a whole process after a stage. It is no peak."""

    stage: str
    """`start`, `base_model_loaded`, `peft_model_loaded`, `ARM_generation` or `benchmark_complete`.
    """
    ram_mb: float
    accelerator_allocated_mb: float | None = None
    accelerator_reserved_mb: float | None = None


class Memory(Section):
    """The adapter's peaks, and how they were found."""

    peak_ram_memory_mb: float | None = None
    peak_accelerator_memory_mb: float | None = None
    process_peak_ram_memory_mb: float | None = None
    """The peak with all models loaded."""
    method: Literal["own process", "subtraction"] | None = None
    ram_resolution_mb: float | None = None
    """How exact the peaks of RAM are, for short inputs."""
    memory_logs: list[MemoryLog] = []


class Sampling(Section):
    """How much was timed."""

    generations: int
    timed_s: float
    undisturbed: float | None = None
    """The share of the pairs that counted, or None where the system gives no evidence."""
    stopped_by: str | None = None
    """The setting that ended the timing, or `need` if a suite's interval was narrow enough."""
    precision_reached: bool | None = None
    shared_with: list[str] = []
    """The experiments that ran in the same lockstep."""
    between_runs: BetweenRuns | None = None


class Amount(Section):
    """An amount of energy."""

    joules: float | None = None
    kwh: float | None = None


class Consumption(Amount):
    """The energy of one run. Where it is not known, the figures are None and `reason` says why."""

    source: EnergySource | None = None
    reason: str | None = None
    per_kwh: float | None = None
    by_component: dict[str, Amount] = {}


class ArmEnergy(Consumption, EstimatedOverhead):
    """A model's energy for one run, and its overhead in energy. Long prompts weigh more in that."""


class Energy(Section):
    """The energy of each model."""

    source: EnergySource | None = None
    reason: str | None = None
    """Why there are no figures, or which part of the machine they leave out."""
    rounds: int | None = None
    arms: dict[str, ArmEnergy] = {}


class Stage(Section):
    """One stage of a run.

    `load_dataset`, `preprocess_dataset` and `load_model` have the peaks of the whole process.
    `prefill`, `decode`, `forward` and `call` are the adapter's alone, as the mean over the
    categories.
    """

    arm: str | None = None
    time: float | None = None
    volume: float | None = None
    """Its amount of work, in `unit`."""
    unit: str | None = None
    throughput: float | None = None
    peak_ram_memory_mb: float | None = None
    peak_accelerator_memory_mb: float | None = None
    energy: Consumption | None = None


class GenerationInfo(Section):
    """The figures by model, category and stage."""

    overall: Metrics = Metrics()
    subject: str | None = "adapter"
    """The arm that `overall`, `memory` and `meta_info` describe: PEFT's format knows only one."""
    unit: str = "tokens"
    """What the task delivers: `tokens`, `samples` or `images`."""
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
