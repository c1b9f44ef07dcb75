"""What `training` found, in a few sentences."""

from adapterbench.experiment.arms import ADAPTER, FULL
from adapterbench.schema.result import Result
from adapterbench.schema.training import TrainingArm
from adapterbench.views.text import interval, number


def conclusion(result: Result) -> str | None:
    arms = result.training.arms if result.training else {}
    adapter = arms.get(ADAPTER, TrainingArm())
    full = arms.get(FULL, TrainingArm())
    sentences = []
    if adapter.step_time:
        against = _against_full(adapter) if adapter.against else ""
        sentences.append(
            f"A training step of the adapter takes {adapter.step_time:.3g} s{against}."
        )
    if adapter.peak_memory_mb:
        other = f", against {number(full.peak_memory_mb)}" if full.peak_memory_mb else ""
        sentences.append(f"Its tensors peak at {number(adapter.peak_memory_mb)} MiB{other}.")
    for name, arm in arms.items():
        if arm.skipped:
            subject = "Full fine-tuning" if name == FULL else f"The {name}"
            sentences.append(f"{subject} was not timed: {arm.skipped.rstrip('.')}.")
    if any(arm.out_of_memory for arm in arms.values()):
        sentences.append("`fit --memory GIB` says what would fit.")
    return " ".join(sentences) or None


def _against_full(arm: TrainingArm) -> str:
    """Returns the clause that compares an arm's step time with that of full fine-tuning."""
    change = arm.change_pct or 0.0
    if arm.verdict not in ("faster", "slower"):
        return f", with no clear difference from full fine-tuning ({interval(arm.change_ci_pct)}%)"
    extent = f"{abs(change):.1f}% {'less' if change < 0 else 'more'} than full fine-tuning"
    return f", {extent} (95% interval {interval(arm.change_ci_pct)})"
