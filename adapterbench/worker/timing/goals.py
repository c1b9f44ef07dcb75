"""How many rounds are wanted, if the budget allows them. A round times one input per category."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from adapterbench.schema.events import StopReason, Timed
from adapterbench.stats.overhead import overall
from adapterbench.stats.samples import Generation
from adapterbench.stats.stopping import (
    PILOT_ROUNDS,
    Aim,
    TimingQuestion,
    growth_needed,
    growth_to_rank,
)

Counts = Mapping[str, int]
"""A number for each category."""
# A look checks whether the question is answered. The rounds grow by this factor between two.
_GROWTH_BETWEEN_LOOKS = 1.2


class Goal:
    """Says how many rounds to time. Its `reason` is reported if the run stops at the goal."""

    reason: ClassVar[StopReason] = "num_inference_runs"

    def rounds(self, inputs: Counts, timed: Sequence[Timed]) -> Counts:
        """Returns the number of rounds wanted for each category, including those that are done.

        It is asked at the start, and again whenever those rounds are done.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class Runs(Goal):
    """Times each input `count` times."""

    count: int

    def rounds(self, inputs: Counts, timed: Sequence[Timed]) -> Counts:
        return {category: self.count * size for category, size in inputs.items()}


@dataclass(frozen=True)
class Precision(Goal):
    """Times until every interval is at most `aim` points wide on either side."""

    aim: float
    reason: ClassVar[StopReason] = "precision_pct"

    def rounds(self, inputs: Counts, timed: Sequence[Timed]) -> Counts:
        pilot = {category: max(PILOT_ROUNDS, size) for category, size in inputs.items()}
        return _grown(pilot, timed, partial(growth_needed, aim=Aim(self.aim)))


@dataclass(frozen=True)
class Need(Goal):
    """Times until every interval is narrow enough to rank its arm among others."""

    inputs_are_alike: bool
    """Whether the inputs of a category are equal work, so that one may stand for all."""
    reason: ClassVar[StopReason] = "need"

    def rounds(self, inputs: Counts, timed: Sequence[Timed]) -> Counts:
        pilot = dict.fromkeys(inputs, 1) if self.inputs_are_alike else inputs
        return _grown(pilot, timed, growth_to_rank)


def _grown(pilot: Counts, timed: Sequence[Timed], growth_of: Callable[..., float]) -> Counts:
    """Returns the pilot's rounds at first, and then the rounds so far times their growth."""
    if not timed:
        return pilot
    done = Counter(event.generation.category for event in timed)
    growth = growth_of([event.generation for event in timed], pilot=done == Counter(pilot))
    return {category: math.ceil(count * growth) for category, count in done.items()}


@dataclass(frozen=True)
class UntilAnswered(Goal):
    """Times until a question on the second arm against the first is answered, or up to `most`."""

    question: TimingQuestion
    most: Runs
    earlier: Sequence[Generation] = ()
    """Generations from another worker, which count towards the answer."""

    def rounds(self, inputs: Counts, timed: Sequence[Timed]) -> Counts:
        generations = [*self.earlier, *(event.generation for event in timed)]
        before = Counter(generation.category for generation in self.earlier)
        done = Counter(generation.category for generation in generations)
        if timed:
            reference, arm = generations[0].arms
            if self.question.is_answered(overall(generations, arm, reference), early=True):
                return done - before
        # Each look is a chance to be wrong, so they come ever more seldom.
        rounds_done = max(done.values(), default=0)
        next_look = max(PILOT_ROUNDS, math.ceil(_GROWTH_BETWEEN_LOOKS * rounds_done))
        return {
            category: min(next_look, most) - before[category]
            for category, most in self.most.rounds(inputs, timed).items()
        }
