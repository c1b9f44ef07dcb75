"""The events that only the workers of `explain` and `serving` report."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from adapterbench.schema.sections import OutputDifference
from adapterbench.stats.samples import Generation

Shape = tuple[int, ...]


class StudyEvent:
    pass


Kind = TypeVar("Kind", bound=StudyEvent)


def of_kind(kind: type[Kind], study_events: Iterable[StudyEvent]) -> list[Kind]:
    return [each for each in study_events if isinstance(each, kind)]


@dataclass(frozen=True)
class InstrumentedModules(StudyEvent):
    """The modules that are watched."""

    names: list[str]
    adapted: bool
    """False for a method that adapts no module, where they are the base's own."""


@dataclass(frozen=True)
class ModulesTimed(StudyEvent):
    whole: Generation
    inside: Generation
    """The same steps, with each site's time as a slice."""


@dataclass(frozen=True)
class Counted(StudyEvent):
    """The mean step of one phase."""

    category: str
    phase: str
    volume: float
    """Of the phase's stage, in the input that was counted."""
    base: Mapping[str, float]
    extra: Mapping[str, float]
    casts: Mapping[str, float]
    largest_rebuilt: Shape | None


@dataclass(frozen=True)
class Profiled(StudyEvent):
    """The mean step of one phase. All but `base_calls` is the adapter's less the base's."""

    category: str
    phase: str
    base_calls: float
    operators: Mapping[str, tuple[float, float]]
    """Calls and seconds."""
    arithmetic: float
    """Seconds on large tensors, inside the sites."""
    calling: float
    """Seconds that the further calls inside the sites take at the least."""


@dataclass(frozen=True)
class Traced(StudyEvent):
    path: str


@dataclass(frozen=True)
class Loaded(StudyEvent):
    """Bytes for each adapter. The last two are known from the second adapter on."""

    adapters: int
    tensors: float
    ram: float | None = None
    accelerator: float | None = None


@dataclass(frozen=True)
class OperationTimed(StudyEvent):
    adapters: int
    operation: str
    seconds: float


@dataclass(frozen=True)
class Unsupported(StudyEvent):
    what: str
    """An operation, or "mixed_batch"."""
    reason: str


@dataclass(frozen=True)
class Mixed(StudyEvent):
    rows: int
    adapters: int
    category: str
    against_alone: OutputDifference
    against_uniform: OutputDifference


@dataclass(frozen=True)
class MixedTimed(StudyEvent):
    generation: Generation
    """The uniform batch stands as the base."""
