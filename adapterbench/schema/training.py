"""The sections of `training` and `fit`."""

from adapterbench.schema.sections import (
    Section,
    TimeChange,
)
from adapterbench.stats.change import Interval


class TrainingMemory(Section):
    """The peak of tensor memory in a training step."""

    peak_memory_mb: float | None = None
    memory: dict[str, float] = {}
    """Its parts. They do not all peak at once, so `activations` is what the others leave."""
    trainable_params: int | None = None
    checkpoint_mb: float | None = None
    """The tensors that `save_pretrained` writes."""
    checkpoint_with_optimizer_mb: float | None = None


class TrainingPhase(TimeChange):
    """The forward pass, the backward pass or the optimizer's update."""

    time: float
    time_ci: Interval | None = None


class TrainingArm(TrainingMemory, TimeChange):
    """One model's training step. The interval of its own time covers only this run's scatter."""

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
    """What `training` found."""

    steps: int = 0
    arms: dict[str, TrainingArm] = {}


class Saving(Section):
    """What one remedy would save by itself."""

    peak_mb: float
    saved_mb: float
    fits: bool | None = None


class Prediction(Section):
    """The peak memory of one job."""

    peak_mb: float | None = None
    peak_on_old_card_mb: float | None = None
    """The peak on a card before Ampere, where the planned card is not known."""
    parts: dict[str, float] = {}
    """For a GPU, these include the allowances `allocator_reserve` and `context`."""
    unavailable: str | None = None
    """Why there is no prediction."""
    batch_size: int | None = None
    tokens: int | None = None
    new_tokens: int | None = None
    fits: bool | None = None
    largest_batch: int | None = None
    adapters: int | None = None
    """How many are loaded, where --adapters gave a number."""
    further_request_mb: float | None = None
    """What each further request at the same time would take."""
    savings: dict[str, Saving] = {}


class Fit(Section):
    """What `fit` predicts."""

    memory_gib: float | None = None
    inference: Prediction | None = None
    training: Prediction | None = None
    full_training: Prediction | None = None
    left_out: list[str] = []
