"""What the worker of `fit` is asked, and what it reports."""

from dataclasses import dataclass

from adapterbench.schema.events import Message
from adapterbench.schema.training import Prediction

LARGEST_BATCH = 4096
"""The search for the largest batch that fits goes no higher."""


@dataclass(frozen=True)
class FitOptions:
    memory_gib: float | None = None
    old_card: bool = False
    adapters: int | None = None
    """How many loaded adapters to count in inference."""


class Predicted(Message):
    job: str
    prediction: Prediction
