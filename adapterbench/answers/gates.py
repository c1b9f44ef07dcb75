"""The rules for when the quality of answers is a regression, which `diff` and `compare` share."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from adapterbench.errors import InputError
from adapterbench.schema.sections import Scores
from adapterbench.stats.answers import NEGLIGIBLE
from adapterbench.stats.change import Change


@dataclass(frozen=True)
class Limits:
    """The user's fixed limits on an arm's scores. None means no limit."""

    min_exact_match: float | None = None
    max_forgetting: float | None = None

    def __post_init__(self) -> None:
        least = self.min_exact_match
        if least is not None and not 0 <= least <= 1:
            raise InputError(f"--min-exact-match {least:g}: give a share from 0 to 1, such as 0.9.")
        most = self.max_forgetting
        if most is not None and not 0 <= most < math.inf:
            raise InputError(f"--max-forgetting {most:g}: give nats a token, such as 0.1.")

    def unmeasured(self, scores: Scores) -> list[str]:
        """Returns the figures that a limit was set for, and that these scores lack."""
        limits = {"exact_match": self.min_exact_match, "forgetting": self.max_forgetting}
        return [key for key, limit in limits.items() if limit is not None and scores[key] is None]

    def broken_by(self, scores: Scores) -> Iterator[str]:
        """Yields a phrase for each limit that these scores break."""
        least = self.min_exact_match
        match = scores.exact_match
        if least is not None and match is not None and match < least:
            yield f"its exact match of {match:.1%} is below the least allowed, {least:.1%}"
        most = self.max_forgetting
        forgetting = scores.forgetting
        if most is not None and forgetting is not None and forgetting > most:
            yield f"its forgetting of {forgetting:.3f} is above the most allowed, {most:g}"


def worse_answers(loss: Change | None, matches: Change | None) -> Iterator[str]:
    """Yields a phrase for each of the two changes that is clearly for the worse."""
    if matches and matches.is_below(0):
        yield f"its exact match fell by {-100 * matches.value:.1f} points"
    if loss and loss.is_above(NEGLIGIBLE):
        yield f"its answer loss rose by {loss.value:.3g}"
