"""What the worker of `explain` reports."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from adapterbench.schema.messages import Message, Timed
from adapterbench.stats.samples import Generation

ATTRIBUTION = "attribution"
Shape = tuple[int, ...]


class InstrumentedModules(Message):
    """The modules that are timed apart."""

    names: list[str]
    adapted: bool
    """False for a method that adapts no module, where they are the base's own."""


class Counted(Message):
    """The mean step of one phase."""

    category: str
    phase: str
    volume: float
    """Of the phase's stage, in the input that was counted."""
    base: Mapping[str, float]
    extra: Mapping[str, float]
    casts: Mapping[str, float]
    largest_rebuilt: Shape | None


class Profiled(Message):
    """The mean step of one phase. All but `base_calls` is the adapter's less the base's."""

    category: str
    phase: str
    base_calls: float
    operators: Mapping[str, tuple[float, float]]
    """Calls and seconds."""
    arithmetic: float
    """Seconds on large tensors, inside the instrumented modules."""
    calling: float
    """Seconds that the further calls inside them take at the least."""


class Traced(Message):
    path: str


def whole_and_inside(timed: Sequence[Timed]) -> tuple[list[Generation], list[Generation]]:
    """The generations of the attribution pass, and the same with a slice for each module."""
    inside = []
    for event in timed:
        whole = event.generation
        times = {p: {arm: event.outputs[arm][p] for arm in whole.arms} for p in whole.times}
        inside.append(replace(whole, times=times))
    return [event.generation for event in timed], inside
