"""Lets experiments that differ only in their adapter share a worker, a base and its timing."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from adapterbench.experiment import Experiment
from adapterbench.experiment.arms import ADAPTER, NEED_AN_ADAPTER
from adapterbench.experiment.hub import model_config
from adapterbench.experiment.settings import BenchmarkConfig
from adapterbench.schema.messages import (
    Measurements,
    OutOfMemory,
    Skipped,
)
from adapterbench.stats.samples import BASE
from adapterbench.storage.fingerprint import digest

LARGEST_GROUP = 8
_LARGE_PARAMETERS = 10**9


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


def _work(experiment: Experiment) -> str | None:
    """Equal for experiments that may share a lockstep, and None for one that must run alone."""
    settings, adapter = experiment.settings, experiment.adapter
    # Trained weights may bring a tokenizer or a vocabulary, and other tasks a head.
    if not adapter or adapter.trained or settings.task not in ("text-generation", "seq2seq"):
        return None
    changes_the_base = adapter.config.get("layer_replication") or "language_model" in str(
        adapter.config
    )
    by_itself = experiment.engine.served or settings.torch_compile or settings.precision_pct
    plain = ADAPTER in settings.arms and set(settings.arms) <= set(NEED_AN_ADAPTER)
    if (
        changes_the_base
        or by_itself
        or not plain
        or experiment.examples
        or settings.energy != "off"
        or _is_large(experiment.model, settings.revision)
    ):
        return None
    shared = settings.model_dump(exclude=set(BenchmarkConfig.with_role("of the adapter")))
    return digest([shared, experiment.model, str(experiment.root), experiment.prompts])


@cache
def _is_large(model: str, revision: str | None) -> bool:
    """Each merged arm may copy the whole base, and a group's would then outgrow the memory."""
    config = model_config(model, revision)
    width, depth = (config.get(key) for key in ("hidden_size", "num_hidden_layers"))
    if not (isinstance(width, int) and isinstance(depth, int)):
        return False
    return 12 * width**2 * depth > _LARGE_PARAMETERS


def joined(members: Sequence[Experiment]) -> Experiment:
    """What the worker gets: one base, and the arms of all."""
    first, *others = members
    if not others:
        return first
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
    name = f"{first.name} and {len(others)} more"
    return replace(first, name=name, adapter=None, study_arms=[first.preset(BASE), *arms])


def needs_a_run_alone(view: Measurements) -> bool:
    """Alone, it gets its own error, or the memory that the others took here."""
    return bool(view.last(Skipped, ADAPTER) or view.last(OutOfMemory) or not view.generations)
