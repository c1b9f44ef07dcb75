"""Decides from the slices' waits which pairs were disturbed, and whether enough remain."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from adapterbench.stats.samples import Generation, with_arms

# A shorter wait is lost in a slice's own scatter. An idle system takes a few percent of a long one.
_LEAST_WAIT_S = 1e-4
_LEAST_WAIT_SHARE = 0.1
# Other work falls on all arms at one rate. An arm's waits are its own doing if they come this many
# times as often as the reference's, and in this much larger a share of its slices.
_OWN_RATE = 3
_OWN_SHARE = 0.25
_MIN_EXTRA_WAITS = 20
LEAST_UNDISTURBED = 0.2
"""If a smaller share of the pairs is left, they are not a fair sample of the work."""
Part = tuple[str, str]
"""A category and a phase."""


def is_disturbed(seconds: float, waited: float) -> bool:
    return waited > max(_LEAST_WAIT_S, _LEAST_WAIT_SHARE * seconds)


def waits_for_itself(generations: Sequence[Generation], arm: str, reference: str) -> bool:
    """Returns whether an arm causes its own waits, as when its threads compete for the cores.

    Such waits are a cost of the arm, and must not be dropped.
    """
    both = with_arms(generations, arm, reference)
    slices = sum(len(g.slices(phase, arm)) for g in both for phase in g.times)
    arm_waits = sum(len(g.waits_of(phase, arm)) for g in both for phase in g.times)
    reference_waits = sum(len(g.waits_of(phase, reference)) for g in both for phase in g.times)
    if arm_waits - reference_waits <= max(_OWN_SHARE * slices, _MIN_EXTRA_WAITS):
        return False
    arm_time = sum(g.total(arm) for g in both)
    reference_time = sum(g.total(reference) for g in both)
    return arm_waits / arm_time > _OWN_RATE * reference_waits / reference_time


def paired(generations: Sequence[Generation], arm: str, reference: str) -> list[Generation]:
    """Returns the generations in which both arms ran, without waits that either caused itself."""
    both = with_arms(generations, arm, reference)
    for one, other in ((arm, reference), (reference, arm)):
        if one != other and waits_for_itself(both, one, other):
            return [replace(g, waits={p: g.waits[p] | {one: {}} for p in g.waits}) for g in both]
    return both


def count_pairs(
    generations: Sequence[Generation], arm: str, reference: str
) -> tuple[Counter[Part], Counter[Part]]:
    """Returns the number of undisturbed pairs and of all pairs, by category and phase."""
    undisturbed = Counter[Part]()
    everything = Counter[Part]()
    for generation in paired(generations, arm, reference):
        for phase in generation.times:
            count = len(generation.slices(phase, arm))
            dropped = generation.waits_of(phase, arm) | generation.waits_of(phase, reference)
            undisturbed[generation.category, phase] += count - len(dropped)
            everything[generation.category, phase] += count
    return undisturbed, everything


def undisturbed_share(generations: Sequence[Generation]) -> float | None:
    """Returns the undisturbed share of all arms' pairs with the first, or None without evidence."""
    if not any(generation.waits for generation in generations):
        return None
    reference, *others = generations[0].arms
    counts = [count_pairs(generations, arm, reference) for arm in others or [reference]]
    return sum(kept.total() for kept, _ in counts) / sum(whole.total() for _, whole in counts)


def is_too_disturbed(generations: Sequence[Generation], arm: str, reference: str) -> bool:
    """Returns whether some phase has no undisturbed pair, or too few are left in all."""
    undisturbed, everything = count_pairs(generations, arm, reference)
    has_gaps = not all(undisturbed[part] for part in everything)
    return has_gaps or undisturbed.total() < LEAST_UNDISTURBED * everything.total()
