"""The tables of training steps, for `training` and `compare --training`."""

from collections.abc import Iterator

from adapterbench.schema.result import Result
from adapterbench.schema.training import TrainingArm
from adapterbench.storage.comparability import settings_of
from adapterbench.views.document import Block, Grid, Paragraph
from adapterbench.views.grids import spoken
from adapterbench.views.text import MISSING, counted, interval, milliseconds, number, percent


def training_blocks(result: Result) -> Iterator[Block]:
    if not (found := result.training):
        return
    if timed := {name: arm for name, arm in found.arms.items() if arm.step_time}:
        yield Paragraph(f"{_step(result)} Times are in ms, over {counted(found.steps, 'step')}.")
        yield Grid.of(_times(name, arm) for name, arm in timed.items())
        yield Grid.of(_change(name, arm) for name, arm in timed.items() if arm.against)
    if weighed := {name: arm for name, arm in found.arms.items() if arm.peak_memory_mb}:
        yield Paragraph("The peak of tensor memory, its parts and a checkpoint, in MiB:")
        yield Grid.of(_memory(name, arm) for name, arm in weighed.items())


def _step(result: Result) -> str:
    """Returns a sentence that says what one training step consists of."""
    settings = settings_of(result)
    arms = result.training.arms.values() if result.training else ()
    reads_text = any(arm.tokens_per_second for arm in arms)
    length = f" of {settings['sequence_length']} tokens" if reads_text else ""
    rows = counted(settings["batch_size"] * settings["gradient_accumulation_steps"], "sample")
    extras = [settings["optimizer"]]
    if settings["gradient_checkpointing"]:
        extras.append("gradient checkpointing")
    if settings["autocast"]:
        extras.append(f"{settings['autocast']} autocast")
    return f"A step is {rows}{length}, with {' and '.join(extras)}."


def _times(name: str, arm: TrainingArm) -> dict[str, str]:
    bounds = " to ".join(map(milliseconds, arm.step_time_ci)) if arm.step_time_ci else MISSING
    rate = "Tokens/s" if arm.tokens_per_second else "Samples/s"
    return {
        "Model": name,
        "Step": milliseconds(arm.step_time),
        "95% interval": bounds,
        **{spoken(phase): milliseconds(figures.time) for phase, figures in arm.phases.items()},
        rate: number(arm.tokens_per_second or arm.samples_per_second, 1),
    }


def _change(name: str, arm: TrainingArm) -> dict[str, str]:
    return {
        "Model": name,
        "Against": arm.against or MISSING,
        "Change in time": percent(arm.change_pct),
        "95% interval": interval(arm.change_ci_pct),
        "Verdict": arm.verdict or MISSING,
    }


def _memory(name: str, arm: TrainingArm) -> dict[str, str]:
    parts = {spoken(part.removesuffix("_state")): mib for part, mib in arm.memory.items()}
    sizes = {"Peak": arm.peak_memory_mb, **parts, "Checkpoint": arm.checkpoint_mb}
    return {"Model": name} | {heading: number(mib, 1) for heading, mib in sizes.items()}
