"""What the worker of `versions` is asked, and what it reports."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from adapterbench.schema.generation import StepCounts
from adapterbench.schema.messages import Message
from adapterbench.schema.sections import OutputDifference
from adapterbench.stats.samples import Generation
from adapterbench.stats.sequential import Question

OLD, NEW = SIDES = "old", "new"


@dataclass(frozen=True)
class Order:
    question: Question | None
    """On the change in time. None times nothing."""
    outputs: bool = False
    memory: bool = False
    operations: bool = False
    earlier: Sequence[Generation] = ()
    """From another worker. They count towards the answer."""


class Unimportable(Message):
    side: str
    reason: str


class Lacking(Message):
    """A method or a field."""

    side: str
    what: str


class SideFailed(Message):
    side: str
    reason: str


class Unmergeable(Message):
    side: str
    reason: str


class SideWeighed(Message):
    side: str
    peak_bytes: int
    counts: dict[str, StepCounts]


class OutputsCompared(Message):
    by_form: Mapping[str, OutputDifference]


class FilesUsed(Message):
    files: frozenset[str] | None
    """From the package's folder. None if the experiment did not run."""
