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
    """Splits experiments into groups of at most `largest` that can share a worker.

    The groups are in the order of their first members.
    """
    alike: dict[object, list[Experiment]] = {}
    for place, experiment in enumerate(experiments):
        # One that must run alone gets its place as a key, which no other has.
        alike.setdefault(_work(experiment) or place, []).append(experiment)
    groups = []
    for members in alike.values():
        group_count = math.ceil(len(members) / largest)
        size = math.ceil(len(members) / group_count)
        groups += [members[start : start + size] for start in range(0, len(members), size)]
    places = {id(experiment): place for place, experiment in enumerate(experiments)}
    return sorted(groups, key=lambda group: places[id(group[0])])


def _work(experiment: Experiment) -> str | None:
    """Returns a key that is equal for experiments that may be timed together.

    Returns None for an experiment that must run alone.
    """
    settings = experiment.settings
    adapter = experiment.adapter
    # Trained weights may bring a tokenizer or a vocabulary, and other tasks a head.
    if not adapter or adapter.trained or settings.task not in ("text-generation", "seq2seq"):
        return None
    config = adapter.config
    changes_the_base = config.get("layer_replication") or "language_model" in str(config)
    needs_own_worker = experiment.engine.served or settings.torch_compile or settings.precision_pct
    has_usual_arms = ADAPTER in settings.arms and set(settings.arms) <= set(NEED_AN_ADAPTER)
    if (
        changes_the_base
        or needs_own_worker
        or not has_usual_arms
        or experiment.examples
        or settings.energy != "off"
        or _is_large(experiment.model, settings.revision)
    ):
        return None
    shared = settings.model_dump(exclude=set(BenchmarkConfig.with_role("of the adapter")))
    texts = [experiment.prompts, experiment.general_text]
    return digest([shared, experiment.model, str(experiment.root), texts])


@cache
def _is_large(model: str, revision: str | None) -> bool:
    """Returns whether the base is too large for a group, by an estimate of its parameters.

    Each merged arm may copy the whole base, and a group's copies would then outgrow the memory.
    """
    config = model_config(model, revision)
    width = config.get("hidden_size")
    depth = config.get("num_hidden_layers")
    if not (isinstance(width, int) and isinstance(depth, int)):
        return False
    # A transformer layer has about 12 * width**2 parameters.
    return 12 * width**2 * depth > _LARGE_PARAMETERS


def joined(members: Sequence[Experiment]) -> Experiment:
    """Returns the experiment that the worker gets: one base, and the arms of all members."""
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
    """Returns whether the group failed to measure a member.

    Run alone, the member gets its own error, or the memory that the others took in the group.
    """
    return bool(view.last(Skipped, ADAPTER) or view.last(OutOfMemory) or not view.generations)
