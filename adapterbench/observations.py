"""The events that only the workers of `explain` and `serving` report."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from adapterbench.results.sections import Difference
from adapterbench.stats.samples import Generation

Shape = tuple[int, ...]


class Observation:
    pass


Kind = TypeVar("Kind", bound=Observation)


def of_kind(kind: type[Kind], observations: Iterable[Observation]) -> list[Kind]:
    return [each for each in observations if isinstance(each, kind)]


@dataclass(frozen=True)
class Sites(Observation):
    """The modules that are watched."""

    names: list[str]
    adapted: bool
    """False for a method that adapts no module, where they are the base's own."""


@dataclass(frozen=True)
class Watched(Observation):
    whole: Generation
    inside: Generation
    """The same steps, with each site's time as a slice."""


@dataclass(frozen=True)
class Counted(Observation):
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
class Profiled(Observation):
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
class Traced(Observation):
    path: str


@dataclass(frozen=True)
class Loaded(Observation):
    """Bytes for each adapter. The last two are known from the second adapter on."""

    adapters: int
    tensors: float
    ram: float | None = None
    accelerator: float | None = None


@dataclass(frozen=True)
class Operated(Observation):
    adapters: int
    operation: str
    seconds: float


@dataclass(frozen=True)
class Unsupported(Observation):
    what: str
    """An operation, or "mixed_batch"."""
    reason: str


@dataclass(frozen=True)
class Mixed(Observation):
    rows: int
    adapters: int
    category: str
    against_alone: Difference
    against_uniform: Difference


@dataclass(frozen=True)
class MixedTimed(Observation):
    generation: Generation
    """The uniform batch stands as the base."""
