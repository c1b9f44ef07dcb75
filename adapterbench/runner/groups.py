"""Lets experiments that differ only in their adapter share a worker, a base and its timing."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from adapterbench.experiment.arms import ADAPTER
from adapterbench.experiment.engine import engine_of
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.events import (
    ArmFact,
    ByArm,
    Event,
    Measurements,
    MemoryRead,
    Note,
    OutOfMemory,
    Peak,
    Skipped,
    Stopped,
    Timed,
)
from adapterbench.stats.samples import BASE

LARGEST_GROUP = 8

_Value = TypeVar("_Value")


def groups_of(experiments: Sequence[Experiment], largest: int) -> list[list[Experiment]]:
    """Splits experiments into groups of at most `largest` that can share a worker.

    The groups are in the order of their first members.
    """
    alike: dict[object, list[Experiment]] = {}
    for place, experiment in enumerate(experiments):
        # One that must run alone gets its place as a key, which no other has.
        key = engine_of(experiment).group_key(experiment) or place
        alike.setdefault(key, []).append(experiment)
    groups = []
    for members in alike.values():
        group_count = math.ceil(len(members) / largest)
        size = math.ceil(len(members) / group_count)
        groups += [members[start : start + size] for start in range(0, len(members), size)]
    places = {id(experiment): place for place, experiment in enumerate(experiments)}
    return sorted(groups, key=lambda group: places[id(group[0])])


def joined(members: Sequence[Experiment]) -> Experiment:
    """Returns the experiment that the worker gets: one base, and the arms of all members."""
    first, *others = members
    if not others:
        return first
    arms = [
        replace(
            arm,
            name=f"{member.name}/{arm.name}",
            form_of=f"{member.name}/{arm.form_of}" if arm.form_of else None,
            member=member.name,
            optional=True,
        )
        for member in members
        for arm in member.arms[1:]
    ]
    name = f"{first.name} and {len(others)} more"
    return replace(first, name=name, adapter=None, study_arms=[first.preset(BASE), *arms])


def needs_a_run_alone(view: Measurements) -> bool:
    """Returns whether the group failed to measure a member.

    Run alone, the member gets its own error, or the memory that the others took in the group.
    """
    return bool(view.last(Skipped, ADAPTER) or view.last(OutOfMemory) or not view.generations)


def seen_by(member: str, group: Experiment, measured: Measurements) -> Measurements:
    """Returns a member's view of its group's events: the base and its own arms, by its names."""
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
