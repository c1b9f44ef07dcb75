"""When a commit counts as good or bad."""

from dataclasses import dataclass
from typing import Literal

from adapterbench.commands.versions.events import Order
from adapterbench.schema.versions import Aspect, ExperimentChange
from adapterbench.stats.change import SAME_WITHIN_PCT
from adapterbench.stats.stopping import TimingQuestion

CommitLabel = Literal["good", "bad", "skip"]
_ANY_CHANGE = TimingQuestion((-SAME_WITHIN_PCT, SAME_WITHIN_PCT))
# In the search, a commit is bad if it is nearer to the bad end than to the good one.
HALF = 0.5
# The answer is confirmed if it makes a quarter of the whole change against its parent.
QUARTER = 0.25


def order_for_the_ends(by: Aspect | None) -> Order:
    """Returns what to measure between the two ends: the aspect `by`, or all if it is None."""
    question = _ANY_CHANGE if by in (None, "time") else None
    return Order(question, outputs=by in (None, "output"), memory=by in (None, "memory"))


def aspects_that_differ(ends: ExperimentChange) -> list[Aspect]:
    """Returns the aspects in which the two ends clearly differ, the one to follow first."""
    in_time = ends.verdict in ("slower", "faster") and abs(ends.change_pct or 0) > SAME_WITHIN_PCT
    differs: dict[Aspect, bool] = {
        "time": in_time,
        "output": ends.outputs_equal is False or bool(ends.new_failure),
        "memory": bool(ends.peak_memory and ends.peak_memory.changed),
    }
    return [aspect for aspect, found in differs.items() if found]


@dataclass(frozen=True)
class Criterion:
    """Marks a commit as good or bad in one aspect, given how the two ends differ."""

    by: Aspect
    ends: ExperimentChange
    share: float
    """How much of the change between the ends a bad commit must show, on a logarithmic scale."""

    @property
    def order(self) -> Order:
        question = TimingQuestion([self._boundary]) if self.by == "time" else None
        return Order(question, outputs=self.by == "output", memory=self.by == "memory")

    def marking(self, change: ExperimentChange) -> CommitLabel:
        if change.error or change.skipped:
            return "skip"
        if self.by == "output" and self.ends.new_failure:
            return "bad" if change.new_failure else "good"
        if self.by == "output":
            if change.outputs_equal is None:
                return "skip"
            return "good" if change.outputs_equal else "bad"
        bounds = change.change_ci_pct
        if self.by == "memory":
            peak = change.peak_memory
            bounds = (peak.change_pct, peak.change_pct) if peak else None
        if not bounds or bounds[0] <= self._boundary <= bounds[1]:
            return "skip"
        # The bad end may be the faster or smaller one, and then a bad commit lies below.
        is_above = bounds[0] > self._boundary
        bad_is_above = self._boundary > 0
        return "bad" if is_above == bad_is_above else "good"

    @property
    def _boundary(self) -> float:
        """Returns the change, in percent, that separates good commits from bad ones."""
        whole = self.ends.peak_memory if self.by == "memory" else self.ends
        assert whole and whole.change_pct
        return float(100 * ((1 + whole.change_pct / 100) ** self.share - 1))
