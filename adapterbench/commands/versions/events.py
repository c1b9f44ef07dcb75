"""What the worker of `versions` is asked, and what it reports."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from adapterbench.schema.events import Message
from adapterbench.schema.generation import StepCounts
from adapterbench.schema.sections import OutputDifference
from adapterbench.stats.samples import Generation
from adapterbench.stats.stopping import TimingQuestion

OLD, NEW = SIDES = "old", "new"


@dataclass(frozen=True)
class Order:
    """Tells the worker what to compare."""

    question: TimingQuestion | None
    """What to find out about the change in time. With None, inference is not timed."""
    outputs: bool = False
    memory: bool = False
    operations: bool = False
    """Whether to time inject, load and merge."""
    earlier: Sequence[Generation] = ()
    """The generations that earlier workers timed. They count towards the answer."""


class Unimportable(Message):
    side: str
    reason: str


class Lacking(Message):
    """Reports that one side lacks the adapter's method, or a field that its config sets."""

    side: str
    what: str


class SideFailed(Message):
    side: str
    reason: str


class Unmergeable(Message):
    side: str
    reason: str


class SideWeighed(Message):
    """Reports one side's peak of tensor memory, and the counts of its steps by phase."""

    side: str
    peak_bytes: int
    counts: dict[str, StepCounts]


class OutputsCompared(Message):
    by_form: Mapping[str, OutputDifference]
    """The keys are "unmerged", "merged" and "generating", or "loss" and "gradients" in training."""


class FilesUsed(Message):
    """Reports which of PEFT's files an experiment runs."""

    files: frozenset[str] | None
    """The paths from the package's folder, or None if the experiment did not run."""
