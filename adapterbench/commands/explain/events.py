"""What the worker of `explain` reports, and how the parent reads the times of the modules."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from adapterbench.schema.events import Message, Timed
from adapterbench.stats.samples import Generation, Steps, Waits

ATTRIBUTION = "attribution"
"""The purpose that marks the `Timed` events of the pass that times each module."""
Shape = tuple[int, ...]


class InstrumentedModules(Message):
    """The modules that are timed apart."""

    names: list[str]
    adapted: bool
    """False for a method that adapts no module, where they are the base's own."""


class Counted(Message):
    """The counted work in the mean step of one phase."""

    category: str
    phase: str
    volume: float
    """The units, such as tokens, that the phase's stage handles in the input that was counted."""
    base: Mapping[str, float]
    extra: Mapping[str, float]
    casts: Mapping[str, float]
    largest_rebuilt: Shape | None


class Profiled(Message):
    """The operators in the mean step of one phase.

    Every figure but `base_calls` is the adapter's minus the base's.
    """

    category: str
    phase: str
    base_calls: float
    operators: Mapping[str, tuple[float, float]]
    """The calls and the seconds of each operator."""
    arithmetic: float
    """Seconds on large tensors, inside the instrumented modules."""
    calling: float
    """The least seconds that the extra calls inside those modules take."""


class Traced(Message):
    """The trace for Perfetto has been written. Its path is relative to the suite."""

    path: str


class ModuleTimes(NamedTuple):
    """The times of one arm in one phase, by step and then by module."""

    seconds: Steps
    slices: list[list[int]]
    """In which slice of its step the module ran."""


def whole_and_inside(timed: Sequence[Timed]) -> tuple[list[Generation], list[Generation]]:
    """Returns the attribution pass's generations, and the same with a slice for each module."""
    inside = []
    for event in timed:
        whole = event.generation
        times = {p: {arm: event.outputs[arm][p].seconds for arm in whole.arms} for p in whole.times}
        waits = {p: {arm: _waits(event, p, arm) for arm in whole.arms} for p in whole.waits}
        inside.append(replace(whole, times=times, waits=waits))
    return [event.generation for event in timed], inside


def _waits(event: Timed, phase: str, arm: str) -> Waits:
    """Returns the waits by module. A module was disturbed if the slice in which it ran was."""
    lost = event.generation.waits_of(phase, arm)
    # Waits count slices through the whole phase, while a module's slice counts from its step.
    step_starts = accumulate(map(len, event.generation.times[phase][arm]), initial=0)
    steps = zip(event.outputs[arm][phase].slices, step_starts, strict=False)
    places = (start + slice_index for slices, start in steps for slice_index in slices)
    return {module: lost[place] for module, place in enumerate(places) if place in lost}
