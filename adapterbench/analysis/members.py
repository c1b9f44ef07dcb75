"""A member's view of its group's measurements: the base and its own arms, by its own names."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from adapterbench.experiment import Experiment
from adapterbench.schema.messages import (
    ArmFact,
    ByArm,
    Event,
    Measurements,
    MemoryRead,
    Note,
    Peak,
    Stopped,
    Timed,
)
from adapterbench.stats.samples import BASE

_Value = TypeVar("_Value")


def seen_by(member: str, group: Experiment, measured: Measurements) -> Measurements:
    if not group.members:
        return measured
    names = {arm.name: arm.own_name for arm in group.arms if arm.member in (None, member)}
    others = [name for name in group.members if name != member]
    view = Measurements(stage=measured.stage, shared_with=others)
    for event in measured.events:
        if own := _own_part(event, member, names):
            view.add(own)
    return view


def _own_part(event: Event, member: str, names: Mapping[str, str]) -> Event | None:
    """Returns the part of an event that concerns a member, or None if no part does."""
    match event:
        case Note() | MemoryRead() | Stopped():
            return event if event.member in (None, member) else None
        case ArmFact() | Peak():
            return replace(event, arm=names[event.arm]) if event.arm in names else None
        case ByArm():
            return replace(event, by_arm=_own(event.by_arm, names))
        case Timed():
            times = {phase: _own(arms, names) for phase, arms in event.generation.times.items()}
            waits = {phase: _own(arms, names) for phase, arms in event.generation.waits.items()}
            generation = replace(event.generation, times=times, waits=waits)
            if generation.arms == [BASE]:
                # The others went on after this member's budget was spent.
                return None
            return Timed(generation, _own(event.outputs, names), event.purpose)
    return event


def _own(by_arm: Mapping[str, _Value], names: Mapping[str, str]) -> dict[str, _Value]:
    """Keeps only the arms in `names`, and renames them as it says."""
    return {names[arm]: value for arm, value in by_arm.items() if arm in names}
