"""Which pairs of slices count, by the system's evidence, and whether enough of them are left."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from adapterbench.stats.samples import Generation, with_arms

# A shorter wait is lost in a slice's own scatter. An idle system takes a few percent of a long one.
_LEAST_WAIT_S, _LEAST_WAIT_SHARE = 1e-4, 0.1
# Other work falls on all arms at one rate. An arm's waits are its own doing if they come this many
# times as often as the reference's, and in this much larger a share of its slices.
_OWN_RATE, _OWN_SHARE = 3, 0.25
_FEWEST_TO_TELL = 20
LEAST_UNDISTURBED = 0.2
"""With a smaller share of pairs left, those are no fair sample of the work."""
Part = tuple[str, str]
"""A category and a phase."""


def is_disturbed(seconds: float, waited: float) -> bool:
    return waited > max(_LEAST_WAIT_S, _LEAST_WAIT_SHARE * seconds)


def waits_for_itself(generations: Sequence[Generation], arm: str, reference: str) -> bool:
    """As when its own threads compete for the cores. That is a cost, and must not be dropped."""
    both = with_arms(generations, arm, reference)
    slices = sum(len(g.slices(phase, arm)) for g in both for phase in g.times)
    own, other = (
        sum(len(g.waits_of(p, name)) for g in both for p in g.times) for name in (arm, reference)
    )
    if own - other <= max(_OWN_SHARE * slices, _FEWEST_TO_TELL):
        return False
    own_time, other_time = (sum(g.total(name) for g in both) for name in (arm, reference))
    return own / own_time > _OWN_RATE * other / other_time


def paired(generations: Sequence[Generation], arm: str, reference: str) -> list[Generation]:
    """Those in which both ran, without the waits that either brought on itself."""
    both = with_arms(generations, arm, reference)
    for one, other in ((arm, reference), (reference, arm)):
        if one != other and waits_for_itself(both, one, other):
            return [replace(g, waits={p: g.waits[p] | {one: {}} for p in g.waits}) for g in both]
    return both


def count_pairs(
    generations: Sequence[Generation], arm: str, reference: str
) -> tuple[Counter[Part], Counter[Part]]:
    """The undisturbed pairs, and all of them."""
    undisturbed, everything = Counter[Part](), Counter[Part]()
    for generation in paired(generations, arm, reference):
        for phase in generation.times:
            count = len(generation.slices(phase, arm))
            dropped = generation.waits_of(phase, arm) | generation.waits_of(phase, reference)
            undisturbed[generation.category, phase] += count - len(dropped)
            everything[generation.category, phase] += count
    return undisturbed, everything


def undisturbed_share(generations: Sequence[Generation]) -> float | None:
    """Of the pairs of all arms with the first. None without evidence."""
    if not any(generation.waits for generation in generations):
        return None
    reference, *others = generations[0].arms
    counts = [count_pairs(generations, arm, reference) for arm in others or [reference]]
    return sum(kept.total() for kept, _ in counts) / sum(whole.total() for _, whole in counts)


def is_too_disturbed(generations: Sequence[Generation], arm: str, reference: str) -> bool:
    undisturbed, everything = count_pairs(generations, arm, reference)
    has_gaps = not all(undisturbed[part] for part in everything)
    return has_gaps or undisturbed.total() < LEAST_UNDISTURBED * everything.total()
