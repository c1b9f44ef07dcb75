"""What can get worse between two results besides the overhead: memory, output, answers, work."""

import math
from collections.abc import Iterator, Sequence

from adapterbench.analysis.headline import leading_arm
from adapterbench.analysis.memory import ram_resolution
from adapterbench.answers.gates import answers_are_no_worse
from adapterbench.experiment.methods import method_name
from adapterbench.schema.generation import Quality, StepCounts
from adapterbench.schema.result import Result
from adapterbench.schema.sections import OutputDifference, Section
from adapterbench.stats.ruling import YES, Ruling
from adapterbench.stats.samples import BASE
from adapterbench.storage.comparability import Mismatch, other_differences, settings_of

# The least exact way to find a peak moves by a tenth between runs, and this is well beyond that.
_MEMORY_RISE = 1.25
_PEAKS = {"peak_ram_memory_mb": "RAM", "peak_accelerator_memory_mb": "accelerator memory"}

# The quality figures that the same weights must give again for the same inputs.
_OUTPUTS = ("perplexity", "answer_loss", "kl_divergence", "top1_agreement", "relative_difference")
# Other kernels round differently, which shows in half precision and in quantized weights.
_FLOAT32_TOLERANCE = 0.002
_LOW_PRECISION_TOLERANCE = 0.05
# A larger fall in top-1 agreement with the unmerged adapter is a regression, whatever the weights.
_MAX_AGREEMENT_FALL = 0.5

# The counts of the work in one step, each with its name on the screen.
COUNTS = {"operators": "operators", "flops": "FLOPs", "allocated_bytes": "bytes allocated"}
# "auto" resolves differently between machines. That changes the casts and kernels, but no FLOPs.
_RESOLVED_FROM_AUTO = ("base_dtypes", "attn_implementation")


class CountChange(Section):
    """What an arm adds to one count of a step, old and new, in percent of the old base's."""

    phase: str
    count: str
    old_pct: float
    new_pct: float

    @property
    def points(self) -> float:
        return self.new_pct - self.old_pct


def ruling_on(old: Result, new: Result, name: str, unlike: Sequence[Mismatch]) -> Ruling:
    """Judges whether one arm got worse in any other way than by its time."""
    before = old.generation_info.arms.get(name)
    after = new.generation_info.arms.get(name)
    if before is None or after is None or before.skipped:
        return YES
    if after.skipped:
        methods = {method_name(side.run_info.peft_config or {}) for side in (old, new)}
        return Ruling.no(f"it no longer runs: {after.skipped}") if len(methods) == 1 else YES
    failures = [] if unlike else list(_memory(old, new, name))
    # Outputs do not depend on the machine.
    is_same_work = all(mismatch.kind == "hardware" for mismatch in unlike)
    if new.generation_info.quality_of(name).is_not_finite:
        if old.generation_info.quality_of(name).is_finite:
            failures.append("its outputs are no longer finite")
    elif is_same_work:
        failures += _output_regressions(old, new, name)
    ruling = Ruling(failures=tuple(failures))
    if {old.meta_info.adapter_weights, new.meta_info.adapter_weights} == {"fresh"}:
        return ruling
    return ruling & answers_are_no_worse(
        new.generation_info,
        name,
        old.generation_info,
        reference=name,
        is_rerun=is_same_work and _same_weights(old, new),
    )


def _memory(old: Result, new: Result, name: str) -> Iterator[str]:
    """Yields a phrase for each peak of memory that rose by clearly more than chance."""
    before = old.generation_info.arms[name]
    after = new.generation_info.arms[name]
    chance = {"RAM": max(ram_resolution(side, name) for side in (old, new))}
    for key, kind in _PEAKS.items():
        if not (before[key] and after[key]):
            continue
        if after[key] > max(_MEMORY_RISE * before[key], before[key] + chance.get(kind, 0)):
            yield f"its peak {kind} rose from {before[key]:,.0f} to {after[key]:,.0f} MiB"


def _output_regressions(old: Result, new: Result, name: str) -> Iterator[str]:
    """Yields at most one phrase, for the gravest way in which an arm's output changed."""
    before = (old.generation_info.quality or {}).get(name)
    after = (new.generation_info.quality or {}).get(name)
    if before is None or after is None:
        return
    is_float32 = new.meta_info.base_dtypes == ["float32"]
    tolerance = _FLOAT32_TOLERANCE if is_float32 else _LOW_PRECISION_TOLERANCE
    same_weights = _same_weights(old, new)
    if _drifted_from_adapter(before.against_adapter, after.against_adapter, same_weights):
        yield "it no longer gives the output of the unmerged adapter"
    elif same_weights and _inputs(old, before) == _inputs(new, after):
        for key in _OUTPUTS:
            if None not in (before[key], after[key]) and _apart(key, before, after, tolerance):
                extent = f"{key} {before[key]:.4g} to {after[key]:.4g}"
                yield f"its output changed for the same weights: {extent}"
                return


def _drifted_from_adapter(
    was: OutputDifference | None, now: OutputDifference | None, same_weights: bool
) -> bool:
    """Returns whether an arm has stopped giving the output of the unmerged adapter.

    Merging into a quantized base always drifts a little, and more for larger weights.
    """
    if was is None or now is None:
        return False
    fall = (was.top1_agreement or 0) - (now.top1_agreement or 0)
    if fall > _MAX_AGREEMENT_FALL:
        return True
    return same_weights and bool(was.unchanged) and now.unchanged is False


def _apart(key: str, before: Quality, after: Quality, tolerance: float) -> bool:
    """Returns whether one quality figure differs by more than the tolerance."""
    if key == "top1_agreement":
        # One near tie may tip either way.
        tolerance += 1.5 / (after.tokens or after.samples or 1)
    return not math.isclose(before[key], after[key], rel_tol=tolerance, abs_tol=tolerance)


def _inputs(result: Result, quality: Quality) -> object:
    """Returns what must be equal for two quality figures to be of the same inputs."""
    answers = result.generation_info.answers
    answer_tokens = answers.tokens if answers else None
    return quality.tokens, quality.samples, settings_of(result)["seed"], answer_tokens


def _same_weights(old: Result, new: Result) -> bool:
    """Returns whether the two results' adapters should give the same output.

    A fresh adapter's weights are random, so another version of PEFT may well draw others.
    """
    # Versions of PEFT differ in their fields, so only a field that both sides set is a change.
    fields = (found for found in other_differences(old, new) if found.kind == "adapter")
    if any(None not in (field.old, field.new) for field in fields):
        return False
    _, old_arm = leading_arm(old)
    _, new_arm = leading_arm(new)
    old_checksum = old_arm.adapter.checksum if old_arm.adapter else None
    new_checksum = new_arm.adapter.checksum if new_arm.adapter else None
    if old_checksum and old_checksum == new_checksum:
        return True
    if new.meta_info.adapter_weights == "trained":
        old_digest = (old.run_info.identity or {}).get("weights")
        new_digest = (new.run_info.identity or {}).get("weights")
        return (
            old_digest is not None
            and old_digest == new_digest
            and old.meta_info.adapter_revision == new.meta_info.adapter_revision
        )
    # Whatever was drawn, an adapter that starts as the base must go on doing so.
    quality = (old.generation_info.quality or {}).get(old.generation_info.subject or "")
    return bool(quality and quality.unchanged)


def count_changes(
    old: Result, new: Result, arm: str, unlike: Sequence[Mismatch]
) -> list[CountChange]:
    """Returns how an arm's counts changed. It is empty if the work differed or a side has none."""
    differing = {mismatch.key for mismatch in unlike if mismatch.kind != "hardware"}
    if not differing <= set(_RESOLVED_FROM_AUTO):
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
