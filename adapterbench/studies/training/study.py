"""`training PATH`: its arms are the adapter and full fine-tuning."""

from dataclasses import replace

from adapterbench.analysis.training import training_figures
from adapterbench.experiment import Experiment, load_one
from adapterbench.experiment.arms import FULL, ArmSpec
from adapterbench.experiment.idle import ENERGY
from adapterbench.experiment.layers import Layer
from adapterbench.experiment.training import as_training
from adapterbench.schema.messages import Measurements
from adapterbench.schema.result import Result
from adapterbench.stats.samples import BASE
from adapterbench.studies.interface import Folder, Study, adapter_arm
from adapterbench.studies.training.view import conclusion
from adapterbench.views.studies import StudyView
from adapterbench.views.training import training_blocks


def plan(overrides: list[Layer], trust_remote_code: bool, path: Folder) -> Experiment:
    """Time real optimizer steps of an adapter against full fine-tuning, and weigh both.

    The work is set by batch_size, sequence_length, gradient_checkpointing,
    gradient_accumulation_steps, autocast and optimizer. No trained weight is saved.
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


STUDY = Study(
    plan=plan,
    analyse=_analyse,
    view=StudyView(
        title="Training {}",
        describe=lambda result: list(training_blocks(result)),
        charts=f"{__package__}.charts:charts",
        conclusion=conclusion,
        has_own_times=True,
    ),
    of_experiment=of_experiment,
    passed=_passed,
    in_any_engine=True,
    idle=("adapter_counts", *ENERGY, "quality", "quality_tokens"),
)
