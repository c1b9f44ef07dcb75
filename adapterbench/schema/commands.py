"""The section that each command adds to a result."""

from typing import Literal

from adapterbench.schema.generation import Matches, StepCounts
from adapterbench.schema.sections import (
    BetweenRuns,
    Gated,
    Hardware,
    HasOverhead,
    IntervalParts,
    OutputDifference,
    Overhead,
    Scores,
    Section,
    TimeChange,
)
from adapterbench.stats.change import Change, Interval, Verdict

Bound = Literal["dispatch", "arithmetic", "both"]

Aspect = Literal["time", "output", "memory"]


class ComparedAdapter(Gated, Scores, TimeChange, HasOverhead):
    """The overhead is against the base. The changes and the verdict are against the reference."""

    name: str
    source: str
    method: str | None = None
    error: str | None = None
    change_parts: IntervalParts | None = None
    adapter_size_mb: float | None = None
    peak_ram_memory_mb: float | None = None
    peak_accelerator_memory_mb: float | None = None
    beaten_by: list[str] = []


class Comparison(Section):
    reference: str | None = None
    choice: str | None = None
    advice: str | None = None
    threshold: float | None = None
    passed: bool | None = None
    """True if every adapter ran and passed every gate, False if one failed, and otherwise None."""
    could_not_tell: list[str] = []
    candidates: list[ComparedAdapter] = []


class ShippedForm(Scores, HasOverhead):
    """Its changes in quality are against the adapter as it was trained."""

    name: str
    engine: str | None = None
    """The server in which it was measured, if it was not measured in transformers."""
    skipped: str | None = None
    against: str | None = None
    """What its overhead is against: the base, or in a server another form there."""
    scored_in_full: bool = True
    """If false, its marks are from the first look at a few rows."""
    fits_only_alone: bool = False
    """Whether it did not fit in memory beside the base, and so was scored but not timed."""
    total_time: float | None = None
    size_mb: float | None = None
    peak_ram_memory_mb: float | None = None
    peak_accelerator_memory_mb: float | None = None
    shift: float | None = None
    """How far it moves the adapter's predictions, over how far the adapter moved the base's."""
    keeps_quality: bool | None = None
    reasons: list[str] = []
    """Why it loses the adapter's quality."""
    could_not_tell: list[str] = []
    fits: bool | None = None

    @property
    def arm(self) -> str:
        """The name under which `generation_info` holds its marks."""
        return arm_name(self.name, self.engine)


def arm_name(form: str, engine: str | None) -> str:
    """Returns a name that tells a form in a server from the same one in transformers."""
    return f"{form} in {engine}" if engine and not form.startswith("gguf") else form


class Shipping(Section):
    engine: str = "transformers"
    """The engine that the advice is for."""
    choice: str | None = None
    advice: str | None = None
    smallest: str | None = None
    memory_gib: float | None = None
    written: str | None = None
    written_form: str | None = None
    write_error: str | None = None
    serve_command: str | None = None
    """The command that serves the written form, where that is one for a server."""
    first_look: Matches | None = None
    """Every model's marks on a few rows, from which it was decided which to score in full."""
    forms: list[ShippedForm] = []


class Part(HasOverhead):
    """A part of an overhead, in percent of the base's time."""

    overhead_pct: float
    share: float | None = None
    modules: int | None = None


class Split(Overhead):
    attributed: Part | None = None
    unattributed: Part | None = None
    by_module_type: dict[str, Part] = {}
    by_layer: dict[str, Part] = {}


class Counts(Section):
    operator_calls: float | None = None
    flops: float | None = None
    bytes: float | None = None
    casts: float | None = None
    rebuilt_bytes: float | None = None
    rebuilt_flops: float | None = None


class Operator(Section):
    calls: float
    time: float


class PhaseSplit(Split):
    bound: Bound | None = None
    arithmetic_share: float | None = None
    base_per_step: Counts = Counts()
    extra_per_step: Counts = Counts()
    extra_per_unit: Counts = Counts()
    casts: dict[str, float] = {}
    largest_rebuilt: list[int] | None = None
    operators: dict[str, Operator] = {}


class Remedy(Section):
    skipped: str | None = None
    gain_pct: float | None = None
    gain_ci_pct: Interval | None = None
    verdict: Verdict | None = None
    left: Overhead | None = None
    output: OutputDifference | None = None

    @property
    def change(self) -> Change | None:
        """The change in time against the adapter, of which the gain is the negative."""
        if self.gain_pct is None:
            return None
        if self.gain_ci_pct is None:
            return Change(-self.gain_pct)
        least, most = self.gain_ci_pct
        return Change(-self.gain_pct, (-most, -least))


class Explanation(Section):
    modules: Literal["adapted", "base"] | None = None
    total: Split = Split()
    phases: dict[str, PhaseSplit] = {}
    remedies: dict[str, Remedy] = {}
    trace: str | None = None


class Duration(Section):
    skipped: str | None = None
    time: float | None = None
    time_ci: Interval | None = None
    times: list[float] = []


class BreakEven(Section):
    """The work from which merging pays, in the task's unit. `high` is None if it may never pay."""

    volume: float
    low: float | None = None
    high: float | None = None


class AdapterCountFigures(Overhead):
    """The figures of a model that has this many adapters loaded, and one of them active."""

    adapters: int
    skipped: str | None = None
    decode: Overhead | None = None
    size_per_adapter_mb: float | None = None
    ram_per_adapter_mb: float | None = None
    accelerator_per_adapter_mb: float | None = None
    operations: dict[str, Duration] = {}
    merge_pays_from: BreakEven | None = None
    merge_and_unmerge_pay_from: BreakEven | None = None


class Merging(Section):
    skipped: str | None = None
    saved_time: float | None = None
    saved_time_ci: Interval | None = None


class MixedBatch(Overhead):
    """Against a uniform batch."""

    skipped: str | None = None
    rows: int | None = None
    adapters: int | None = None
    category: str | None = None
    uniform_time: float | None = None
    mixed_time: float | None = None
    phases: dict[str, Overhead] = {}
    against_alone: OutputDifference | None = None
    against_uniform: OutputDifference | None = None


class Serving(Section):
    loaded: list[AdapterCountFigures] = []
    merging: Merging = Merging()
    mixed_batch: MixedBatch = MixedBatch()


class TrainingMemory(Section):
    peak_memory_mb: float | None = None
    memory: dict[str, float] = {}
    trainable_params: int | None = None
    checkpoint_mb: float | None = None
    checkpoint_with_optimizer_mb: float | None = None


class TrainingPhase(TimeChange):
    time: float
    time_ci: Interval | None = None


class TrainingArm(TrainingMemory, TimeChange):
    skipped: str | None = None
    out_of_memory: bool = False
    against: str | None = None
    """The arm that its changes are against."""
    step_time: float | None = None
    step_time_ci: Interval | None = None
    tokens_per_second: float | None = None
    samples_per_second: float | None = None
    phases: dict[str, TrainingPhase] = {}
    losses: list[float] = []
    step_times: dict[str, list[float]] = {}


class Training(Section):
    steps: int = 0
    arms: dict[str, TrainingArm] = {}


class Saving(Section):
    peak_mb: float
    saved_mb: float
    fits: bool | None = None


class Prediction(Section):
    peak_mb: float | None = None
    peak_on_old_card_mb: float | None = None
    parts: dict[str, float] = {}
    unavailable: str | None = None
    batch_size: int | None = None
    tokens: int | None = None
    new_tokens: int | None = None
    fits: bool | None = None
    largest_batch: int | None = None
    adapters: int | None = None
    """How many are loaded, where --adapters gave a number."""
    further_request_mb: float | None = None
    savings: dict[str, Saving] = {}


class Fit(Section):
    memory_gib: float | None = None
    inference: Prediction | None = None
    training: Prediction | None = None
    full_training: Prediction | None = None
    left_out: list[str] = []


class PeftVersion(Section):
    name: str
    version: str | None = None
    commit: str | None = None
    dirty: bool = False
    content: str | None = None


class VersionChange(TimeChange):
    """The change in time from the old PEFT to the new one."""

    old_time: float | None = None
    new_time: float | None = None


class PeakChange(Section):
    old_mb: float
    new_mb: float
    change_pct: float
    changed: bool


class ExperimentChange(Gated, VersionChange):
    name: str
    model_id: str | None = None
    skipped: str | None = None
    error: str | None = None
    bad_input: bool = False
    new_failure: str | None = None
    outputs_equal: bool | None = None
    gradients_equal: bool | None = None
    outputs: dict[str, OutputDifference] = {}
    change_parts: IntervalParts | None = None
    phases: dict[str, VersionChange] = {}
    operations: dict[str, VersionChange] = {}
    peak_memory: PeakChange | None = None
    counts: dict[str, dict[str, StepCounts]] = {}
    generations: int = 0
    timed_s: float = 0.0
    warnings: list[str] = []


class Versions(Section):
    old: PeftVersion
    new: PeftVersion
    threshold: float
    passed: bool | None = None
    could_not_tell: list[str] = []
    regressions: int = 0
    comparisons: int = 0
    experiments: list[ExperimentChange] = []
    unaffected: list[str] = []
    not_run: list[str] = []


class Commit(Section):
    commit: str
    subject: str


class BisectStep(ExperimentChange):
    commit: str
    subject: str
    against: str
    role: Literal["ends", "search", "confirmation"]
    outcome: Literal["good", "bad", "skip"]


class Bisection(VersionChange):
    """The change is that across `commit`."""

    good: str
    bad: str
    by: Aspect | None = None
    also_differs: list[Aspect] = []
    commit: str | None = None
    subject: str | None = None
    reason: str | None = None
    range: list[Commit] = []
    steps: list[BisectStep] = []


class Recovery(Overhead):
    name: str
    planted_pct: float
    passed: bool


class Calibration(Section):
    passed: bool = False
    error: str | None = None
    smallest_detectable_pct: float | None = None
    checks: list[Recovery] = []
    advice: list[str] = []
    between_runs: BetweenRuns | None = None
    generations: int = 0
    model_id: str
    hardware: Hardware
