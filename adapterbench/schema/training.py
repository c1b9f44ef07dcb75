"""The sections that `training` and `fit` add to a result. Parts are in MiB, and sum to the peak."""

from adapterbench.schema.sections import Section
from adapterbench.stats.estimate import Interval, Verdict


class TrainingMemory(Section):
    peak_memory_mb: float | None = None
    memory: dict[str, float] = {}
    trainable_params: int | None = None
    checkpoint_mb: float | None = None
    checkpoint_with_optimizer_mb: float | None = None


class Change(Section):
    change_pct: float | None = None
    change_ci_pct: Interval | None = None
    verdict: Verdict | None = None


class TrainingPhase(Change):
    time: float
    time_ci: Interval | None = None


class TrainingArm(TrainingMemory, Change):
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
