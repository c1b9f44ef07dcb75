"""`training PATH` measures what a training step costs, against full fine-tuning."""

from collections.abc import Iterator
from dataclasses import replace

from adapterbench.analysis.training import training_figures
from adapterbench.commands.study import Folder, Study, adapter_arm
from adapterbench.experiment.arms import ADAPTER, FULL, ArmSpec
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.idle import ENERGY
from adapterbench.experiment.loading import load_one
from adapterbench.experiment.training import as_training
from adapterbench.schema.events import Measurements
from adapterbench.schema.result import Result
from adapterbench.schema.training import TrainingArm
from adapterbench.settings.layers import Layer
from adapterbench.stats.samples import BASE
from adapterbench.views.document import Figure
from adapterbench.views.summary import StudyView
from adapterbench.views.text import interval, number
from adapterbench.views.training import training_blocks


def plan(overrides: list[Layer], trust_remote_code: bool, path: Folder) -> Experiment:
    """Time real optimizer steps of an adapter against full fine-tuning, and weigh both.

    The work is set by batch_size, sequence_length, gradient_checkpointing,
    gradient_accumulation_steps, autocast and optimizer. No trained weight is saved.

    It takes causal models, seq2seq models and classifiers, whose labels it makes up. On a quantized
    or float16 base, the adapter is measured alone. A quantized base is prepared as in PEFT's
    recipe. Prompt learning starts from fresh weights, since PEFT does not save its encoder.

    The run fails if no trainable weight moved, or if a frozen one did.
    """
    return of_experiment(load_one(path, overrides, trust_remote_code))


def of_experiment(given: Experiment) -> Experiment:
    """Returns the experiment with the arms that `training` compares."""
    experiment = as_training(given)
    adapter = adapter_arm(experiment, "training")
    control = [replace(adapter, name=name) for name in given.settings.arms if name == "control"]
    arms = [ArmSpec(BASE), adapter, ArmSpec(FULL), *control]
    return replace(experiment, command="training", study_arms=arms)


def _analyse(experiment: Experiment, measured: Measurements, result: Result) -> None:
    result.training = training_figures(experiment, measured)


def _passed(result: Result) -> bool:
    """Checks that no arm was skipped, apart from full fine-tuning."""
    arms = result.training.arms if result.training else {}
    return not any(arm.skipped for name, arm in arms.items() if name != FULL)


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


def charts(result: Result) -> Iterator[Figure]:
    from adapterbench.views.charts import parts_chart

    arms = result.training.arms if result.training else {}
    times = {
        name: {phase: 1000 * figures.time for phase, figures in arm.phases.items()}
        for name, arm in arms.items()
        if arm.phases
    }
    if times:
        yield "Where does a step's time go?", "One optimizer step.", parts_chart(times, "ms")
    if sizes := {name: arm.memory for name, arm in arms.items() if arm.memory}:
        yield "What fills the memory?", "The peak of tensors.", parts_chart(sizes, "MiB")


STUDY = Study(
    plan=plan,
    analyse=_analyse,
    view=StudyView(
        title="Training {}",
        describe=lambda result: list(training_blocks(result)),
        charts=charts,
        conclusion=conclusion,
        has_own_times=True,
    ),
    of_experiment=of_experiment,
    passed=_passed,
    runs_the_engines_job=True,
    idle=(
        "adapter_counts",
        *ENERGY,
        "quality",
        "quality_tokens",
        "match",
        "answer_pattern",
        "answer_max_tokens",
    ),
)
