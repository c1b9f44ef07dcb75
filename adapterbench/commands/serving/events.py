"""What the worker of `serving` reports, and the names that it shares with the parent."""

from adapterbench.experiment.arms import ADAPTER
from adapterbench.schema.commands import MixedBatch
from adapterbench.schema.events import Message

MERGED_IN_PLACE = "merged_in_place"

OPERATIONS = ("load", "switch", "hot_swap", "merge", "unmerge")

# The least and the most of six samples hold their true median 97 times in 100.
REPEATS = 6


def arm_with(adapters: int) -> str:
    """Returns the name of the arm that has this many adapters loaded."""
    return ADAPTER if adapters == 1 else f"{adapters}_loaded"


class Loaded(Message):
    """The bytes that each adapter takes. `ram` and `accelerator` need two adapters or more."""

    adapters: int
    tensors: float
    ram: float | None = None
    accelerator: float | None = None


class Unsupported(Message):
    what: str
    """An operation, or "mixed_batch"."""
    reason: str


class MixedChecked(Message):
    batch: MixedBatch
