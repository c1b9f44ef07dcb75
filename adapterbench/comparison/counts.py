"""Compares the work that an arm adds to a step, which holds across machines where times do not."""

from collections.abc import Sequence

from adapterbench.comparison.comparability import Mismatch
from adapterbench.schema.generation import StepCounts
from adapterbench.schema.result import Result
from adapterbench.schema.sections import Section
from adapterbench.stats.samples import BASE

COUNTS = {"operators": "operators", "flops": "FLOPs", "allocated_bytes": "bytes allocated"}
# "auto" resolves differently between machines. That changes the casts and kernels, but no FLOPs.
_RESOLVED = ("base_dtypes", "attn_implementation")


class CountChange(Section):
    """What the arm adds to the base's count for one step, in percent of that."""

    phase: str
    count: str
    old_pct: float
    new_pct: float

    @property
    def points(self) -> float:
        return self.new_pct - self.old_pct


def count_changes(
    old: Result, new: Result, arm: str, unlike: Sequence[Mismatch]
) -> list[CountChange]:
    """Returns how an arm's counts changed. It is empty if the work differed or one has none."""
    differing = {mismatch.key for mismatch in unlike if mismatch.kind != "hardware"}
    if not differing <= set(_RESOLVED):
        return []
    old_base = _counts(old, BASE)
    new_base = _counts(new, BASE)
    before = _counts(old, arm)
    after = _counts(new, arm)
    comparable_counts = ["flops"] if differing else list(COUNTS)
    changes = []
    for phase in before:
        if not all(phase in counts for counts in (after, old_base, new_base)):
            continue
        for count in comparable_counts:
            # Both are divided by the old base, since another device runs a base in other operators.
            whole = old_base[phase][count]
            if not whole:
                continue
            changes.append(
                CountChange(
                    phase=phase,
                    count=count,
                    old_pct=round(100 * (before[phase][count] - old_base[phase][count]) / whole, 3),
                    new_pct=round(100 * (after[phase][count] - new_base[phase][count]) / whole, 3),
                )
            )
    return changes


def more_work(changes: Sequence[CountChange], threshold: float) -> list[str]:
    """Returns a phrase for each count that rose by more than `threshold`.

    It returns none if another count fell, as when more operators do less arithmetic, since only a
    time can then tell which is worse.
    """
    if any(change.points < -threshold for change in changes):
        return []
    return [
        f"the {COUNTS[change.count]} that it adds to a {change.phase} step rose from "
        f"{change.old_pct:.1f}% of the base's to {change.new_pct:.1f}%"
        for change in changes
        if change.points > threshold
    ]


def _counts(result: Result, name: str) -> dict[str, StepCounts]:
    arm = result.generation_info.arms.get(name)
    if arm and arm.counts:
        return arm.counts
    return {}
