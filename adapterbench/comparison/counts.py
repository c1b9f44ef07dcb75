"""Compares the work that an arm adds to a step, which holds across machines where times do not."""

from collections.abc import Sequence

from adapterbench.comparison.comparability import Mismatch
from adapterbench.schema.generation import StepCounts
from adapterbench.schema.result import Result
from adapterbench.schema.sections import Section
from adapterbench.stats.samples import BASE

COUNTS = {"operators": "operators", "flops": "FLOPs", "allocated_bytes": "bytes allocated"}
# What "auto" comes to differs between machines. It changes the casts and kernels, but no FLOPs.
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
    """Empty where the two did different work, or one has no counts."""
    others = {mismatch.key for mismatch in unlike if mismatch.kind != "hardware"}
    if not others <= set(_RESOLVED):
        return []
    bases = [_counts(side, BASE) for side in (old, new)]
    before, after = _counts(old, arm), _counts(new, arm)
    # Both are set against one base, since another device runs the base in other operators.
    return [
        CountChange(
            phase=phase,
            count=count,
            old_pct=round(100 * (before[phase][count] - bases[0][phase][count]) / whole, 3),
            new_pct=round(100 * (after[phase][count] - bases[1][phase][count]) / whole, 3),
        )
        for phase in before
        if all(phase in counts for counts in (after, *bases))
        for count in (["flops"] if others else COUNTS)
        if (whole := bases[0][phase][count])
    ]


def more_work(changes: Sequence[CountChange], threshold: float) -> list[str]:
    """Where another count fell, as when more operators do less arithmetic, only a time can tell."""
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
    return (arm.counts if arm else None) or {}
