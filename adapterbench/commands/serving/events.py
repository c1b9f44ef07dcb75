"""What the worker of `serving` reports, and the names that it shares with the parent."""

from adapterbench.experiment.arms import ADAPTER
from adapterbench.schema.causes import MixedBatch
from adapterbench.schema.events import Message

MERGED_IN_PLACE = "merged_in_place"
"""The arm that shows what merging saves. It is merged as a server would, so it can be unmerged."""

OPERATIONS = ("load", "switch", "hot_swap", "merge", "unmerge")
"""What a server does between requests. Each is timed for each number of loaded adapters."""

REPEATS = 6
"""How often each operation is timed. The range of six holds the true median 97 times in 100."""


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
    """A mixed batch's outputs have been compared. Its times follow in `Timed` events."""

    batch: MixedBatch
