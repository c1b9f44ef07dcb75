"""Whether a server or a folder runs the model that was trained."""

from typing import Literal

from adapterbench.schema.sections import Section

Cause = Literal["template", "tokens", "base", "not_applied", "scale", "weights", "stop"]


class Verification(Section):
    """A distance is the root mean square of the differences in log-probability, in nats."""

    verified: bool | None = None
    """True if it is the trained model, false if it is not, and None if that could not be told."""
    cause: Cause | None = None
    finding: str | None = None
    """What differs, or why it could not be told."""
    fix: str | None = None
    target: str | None = None
    """What was checked."""
    identical_answers: float | None = None
    """The share of the prompts that got the very answer that PEFT gives."""
    prompts: int = 0
    places: int = 0
    """The number of generated tokens at which the log-probabilities were compared."""
    distance: float | None = None
    """From the trained model in PEFT."""
    noise: float | None = None
    """The distance that another precision and other kernels explain."""
    noise_from: str | None = None
    tolerance: float | None = None
    effect: float | None = None
    """The distance between the trained model and its base."""
    scale: float | None = None
    """Where the cause is the scale, the share of its trained strength that the adapter has."""
