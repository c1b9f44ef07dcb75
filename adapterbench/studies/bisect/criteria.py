"""When a commit counts as good or bad."""

from dataclasses import dataclass
from typing import Literal

from adapterbench.schema.versions import Aspect, ExperimentChange
from adapterbench.stats.estimate import SAME_WITHIN_PCT
from adapterbench.stats.sequential import Question
from adapterbench.studies.versions.events import Order

Marking = Literal["good", "bad", "skip"]
_ANY_CHANGE = Question((-SAME_WITHIN_PCT, SAME_WITHIN_PCT))
# A commit is bad if it is nearer to the bad end. It is the answer if it makes a quarter of the way.
HALF, QUARTER = 0.5, 0.25


def order_for_the_ends(by: Aspect | None) -> Order:
    question = _ANY_CHANGE if by in (None, "time") else None
    return Order(question, outputs=by in (None, "output"), memory=by in (None, "memory"))


def aspects_that_differ(ends: ExperimentChange) -> list[Aspect]:
    in_time = ends.verdict in ("slower", "faster") and abs(ends.change_pct or 0) > SAME_WITHIN_PCT
    differs: dict[Aspect, bool] = {
        "time": in_time,
        "output": ends.outputs_equal is False or bool(ends.new_failure),
        "memory": bool(ends.peak_memory and ends.peak_memory.changed),
    }
    return [aspect for aspect, found in differs.items() if found]


@dataclass(frozen=True)
class Criterion:
    by: Aspect
    ends: ExperimentChange
    share: float
    """Of the ratio between the ends, which a bad commit must reach."""

    @property
    def order(self) -> Order:
        question = Question([self._boundary]) if self.by == "time" else None
        return Order(question, outputs=self.by == "output", memory=self.by == "memory")

    def marking(self, change: ExperimentChange) -> Marking:
        if change.error or change.skipped:
            return "skip"
        if self.by == "output" and self.ends.new_failure:
            return "bad" if change.new_failure else "good"
        if self.by == "output":
            return (
                "skip"
                if change.outputs_equal is None
                else "good"
                if change.outputs_equal
                else "bad"
            )
        bounds = change.change_ci_pct
        if self.by == "memory":
            peak = change.peak_memory
            bounds = (peak.change_pct, peak.change_pct) if peak else None
        if not bounds or bounds[0] <= self._boundary <= bounds[1]:
            return "skip"
        return "bad" if (bounds[0] > self._boundary) == (self._boundary > 0) else "good"

    @property
    def _boundary(self) -> float:
        whole = self.ends.peak_memory if self.by == "memory" else self.ends
        assert whole and whole.change_pct
        return float(100 * ((1 + whole.change_pct / 100) ** self.share - 1))
