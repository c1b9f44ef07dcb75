"""Lets experiments that differ only in their adapter share a worker, a base and its timing."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TypeVar

from adapterbench.experiment import Experiment
from adapterbench.experiment.arms import ADAPTER, NEED_AN_ADAPTER
from adapterbench.experiment.settings import BenchmarkConfig
from adapterbench.runner import MEASURE, Outcome, run_experiment, run_worker
from adapterbench.schema.generation import MemoryLog
from adapterbench.schema.messages import (
    ArmFact,
    Event,
    Failure,
    Finished,
    ForArm,
    GenerationTimed,
    Note,
    Peak,
    Progress,
    Report,
    Restarted,
    Scored,
    SharedLockstep,
    Skipped,
    Stopped,
)
from adapterbench.stats.samples import BASE
from adapterbench.storage.fingerprint import digest

Watch = Callable[[Experiment], AbstractContextManager[Report]]
LARGEST_GROUP = 8
_Value = TypeVar("_Value")
_JOB = "adapterbench.worker.passes.group:measure_group"


def groups_of(experiments: Sequence[Experiment], largest: int) -> list[list[Experiment]]:
    alike: dict[object, list[Experiment]] = {}
    for place, experiment in enumerate(experiments):
        alike.setdefault(_work(experiment) or place, []).append(experiment)
    groups = []
    for members in alike.values():
        size = math.ceil(len(members) / math.ceil(len(members) / largest))
        groups += [members[start : start + size] for start in range(0, len(members), size)]
    places = {id(experiment): place for place, experiment in enumerate(experiments)}
    return sorted(groups, key=lambda group: places[id(group[0])])


def run_group(members: Sequence[Experiment], watch: Watch, verbose: bool) -> Iterator[Outcome]:
    """The group runs as its first member. Any member that it leaves unmeasured runs alone."""
    first, *others = shares = [_Share(member) for member in members]

    def together(experiment: Experiment, report: Report, verbose: bool) -> Failure | None:
        def relay(event: Event) -> None:
            for share in others:
                share.events += share.of(event)
            for own in first.of(event):
                about = f"{experiment.name} and {len(others)} more"
                report(replace(own, about=about) if isinstance(own, Progress) else own)

        started = time.monotonic()
        failure = run_worker(_JOB, _as_one(members), relay, verbose)
        for share in shares:
            share.is_sound &= not failure
            names = [member.name for member in members if member is not share.experiment]
            share.events.append(SharedLockstep(names, time.monotonic() - started))
        if failure:
            report(
                Finished(f"A group of {len(members)} failed, so each runs alone: {failure.cause}")
            )
        if first.is_sound:
            first.replay(experiment, report, verbose)
            return None
        for event in (Restarted(), *map(Note, experiment.warnings)):
            report(event)
        return run_worker(MEASURE, experiment, report, verbose)

    for share in shares:
        job = together if share is first else share.replay if share.is_sound else MEASURE
        with watch(share.experiment) as progress:
            shown = _without_progress(progress) if job == share.replay else progress
            outcome = run_experiment(share.experiment, shown, verbose, job)
        yield outcome


def _without_progress(report: Report) -> Report:
    """For a member that is already measured, and only has to be saved."""
    return lambda event: None if isinstance(event, Progress) else report(event)


def _work(experiment: Experiment) -> str | None:
    """Equal for experiments that may share a lockstep, and None for one that must run alone."""
    settings, adapter = experiment.settings, experiment.adapter
    # Trained weights may bring a tokenizer or a vocabulary, and other tasks a head.
    if not adapter or adapter.trained or settings.task not in ("text-generation", "seq2seq"):
        return None
    changes_the_base = adapter.config.get("layer_replication") or "language_model" in str(
        adapter.config
    )
    by_itself = settings.served or settings.torch_compile or settings.precision_pct
    plain = ADAPTER in settings.arms and set(settings.arms) <= set(NEED_AN_ADAPTER)
    if (
        changes_the_base
        or by_itself
        or not plain
        or experiment.examples
        or settings.energy != "off"
    ):
        return None
    shared = settings.model_dump(exclude=set(BenchmarkConfig.with_role("of the adapter")))
    return digest([shared, experiment.model, str(experiment.root), experiment.prompts])


def _as_one(members: Sequence[Experiment]) -> Experiment:
    arms = [
        replace(
            arm,
            name=f"{member.name}/{arm.name}",
            variant_of=arm.variant_of and f"{member.name}/{arm.variant_of}",
            member=member.name,
            optional=True,
        )
        for member in members
        for arm in member.arms[1:]
    ]
    return replace(members[0], adapter=None, study_arms=[members[0].preset(BASE), *arms])


class _Share:
    """One experiment's part in a group's events, under the names that it would have alone."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment, self.events, self.is_sound = experiment, list[Event](), True
        self._names = {f"{experiment.name}/{arm.name}": arm.name for arm in experiment.arms[1:]}
        self._names[BASE] = BASE
        self._sat_out = False

    def of(self, event: Event) -> list[Event]:
        names = self._names
        match event:
            case ForArm():
                return [event.event] * (event.arm in names)
            case ArmFact() | Peak():
                if isinstance(event, Skipped) and event.arm in names:
                    # Alone, it gets its own error, or the memory that the others took here.
                    self.is_sound &= names[event.arm] != ADAPTER and "memory" not in event.skipped
                return [replace(event, arm=names[event.arm])] if event.arm in names else []
            case MemoryLog() if event.stage.endswith("_generation"):
                name = names.get(event.stage.removesuffix("_generation"))
                return [event.model_copy(update={"stage": f"{name}_generation"})] * bool(name)
            case Scored():
                return [Scored(self._own(event.by_arm))]
            case GenerationTimed():
                times = {p: self._own(by_arm) for p, by_arm in event.generation.times.items()}
                generation = replace(event.generation, times=times)
                self._sat_out |= generation.arms == [BASE]
                outputs = event.outputs and self._own(event.outputs)
                return [] if self._sat_out else [GenerationTimed(generation, outputs)]
            case Stopped() if self._sat_out:
                return [Stopped("time_budget_s")]
        return [event]

    def replay(self, experiment: Experiment, report: Report, verbose: bool) -> None:
        for event in self.events:
            if not isinstance(event, Progress):
                report(event)

    def _own(self, by_arm: Mapping[str, _Value]) -> dict[str, _Value]:
        return {self._names[arm]: value for arm, value in by_arm.items() if arm in self._names}
