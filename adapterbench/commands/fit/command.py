"""`fit PATH [--memory GIB] [--adapters N]`"""

import math
from dataclasses import replace
from typing import Annotated

import typer

from adapterbench.commands.fit.events import FitOptions, Predicted
from adapterbench.commands.fit.view import charts, conclusion, describe, predictions
from adapterbench.commands.study import Folder, Study, adapter_arm, section_document
from adapterbench.errors import InputError
from adapterbench.experiment.arms import ArmSpec
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.loading import load_one
from adapterbench.experiment.training import as_training
from adapterbench.schema.events import Measurements
from adapterbench.schema.result import Result
from adapterbench.schema.training import Fit
from adapterbench.settings.config import BenchmarkConfig
from adapterbench.settings.layers import Layer
from adapterbench.stats.samples import BASE
from adapterbench.views.summary import StudyView

_MOST_ADAPTERS = 100_000
LEFT_OUT = ["the process itself, with its libraries", "scratch space inside kernels"]
"""What a prediction for a CPU leaves out. On a GPU, `on_a_card` adds allowances for these."""


def plan(
    overrides: list[Layer],
    trust_remote_code: bool,
    path: Folder,
    memory: Annotated[
        float | None, typer.Option(metavar="GIB", help="Say what fits in this much memory.")
    ] = None,
    old_card: Annotated[
        bool, typer.Option("--old-card", help="Plan for a card before Ampere: a T4 or a V100.")
    ] = False,
    adapters: Annotated[
        int | None, typer.Option(metavar="N", help="Count this many loaded adapters in inference.")
    ] = None,
) -> Experiment:
    """Predict the peak of memory, for inference and for training.

    Runs the model's own code on tensors that have shapes and no values. It downloads none of the
    base's weights. To plan for a GPU on a machine without one, add --set device=cuda.

    It counts tensors. For a GPU it adds 12% for the allocator's reserve, and an assumed 600 MiB for
    the CUDA context. Quantized layers and the optimizers of bitsandbytes are worked out from their
    shapes. The figures are for transformers, and a server lays its memory out otherwise.

    Exits 1 if the code needs values. That holds for AdaMSS, BOFT, FRoD, SHiRA, UniLoRA, WaveFT and
    X-LoRA, and in training also for AdaLoRA, CPT, VB-LoRA and adafactor.
    """
    if memory is not None and not 0 < memory < math.inf:
        raise InputError(f"--memory {memory:g}: give the GiB of your card, such as 24.")
    if adapters is not None and not 1 <= adapters <= _MOST_ADAPTERS:
        raise InputError(f"--adapters {adapters}: give a number from 1 to {_MOST_ADAPTERS:,}.")
    card = [Layer("--old-card", {"device": "cuda"})] if old_card else []
    experiment = of_experiment(load_one(path, [*card, *overrides], trust_remote_code))
    return replace(
        experiment, options=FitOptions(memory_gib=memory, old_card=old_card, adapters=adapters)
    )


def of_experiment(given: Experiment) -> Experiment:
    """Returns the experiment with the arms that `fit` needs, and with no time budget."""
    adapter = as_training(given).adapter
    warnings = [*given.warnings]
    if given.settings.torch_compile:
        warnings.append("fit predicts the memory without torch_compile.")
    arms = [ArmSpec(BASE), replace(adapter_arm(given, "fit"), adapter=adapter)]
    return replace(
        given.changed(time_budget_s=None),
        command="fit",
        options=FitOptions(),
        study_arms=arms,
        trains=True,
        warnings=warnings,
    )


def _analyse(experiment: Experiment, measured: Measurements, result: Result) -> None:
    found = {event.job: event.prediction for event in measured.of_kind(Predicted)}
    has_allowances = any("context" in prediction.parts for prediction in found.values())
    left_out = [] if has_allowances else LEFT_OUT
    result.fit = Fit(
        memory_gib=experiment.options_as(FitOptions).memory_gib, left_out=left_out, **found
    )


STUDY = Study(
    plan=plan,
    analyse=_analyse,
    view=StudyView(
        title="Memory that {} needs",
        describe=describe,
        charts=charts,
        conclusion=conclusion,
        has_own_times=True,
    ),
    stages={
        "skeleton": "building the model from its config",
        "inference": "running inference on fake tensors",
        "training": "training the adapter on fake tensors",
        "full_training": "training all weights on fake tensors",
    },
    of_experiment=of_experiment,
    document=lambda experiment, outcome: section_document("fit", outcome),
    passed=lambda result: not any(each.unavailable for each in predictions(result).values()),
    idle=[key for key in BenchmarkConfig.with_role("measuring") if key != "timeout_s"],
)
