"""`serving PATH`: its arms are the adapter alone, merged, and beside more and more copies."""

from dataclasses import replace
from typing import Annotated

import typer

from adapterbench.commands.serving.analysis import analyse
from adapterbench.commands.serving.events import MERGED_IN_PLACE, arm_with
from adapterbench.commands.serving.view import charts, describe
from adapterbench.commands.study import Folder, Study, adapter_arm
from adapterbench.experiment.arms import ADAPTER, ArmSpec
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.idle import ENERGY, QUALITY
from adapterbench.experiment.loading import load_one
from adapterbench.settings.layers import Layer
from adapterbench.stats.samples import BASE
from adapterbench.views.summary import StudyView


def plan(
    overrides: list[Layer],
    trust_remote_code: bool,
    path: Folder,
    adapters: Annotated[
        str | None,
        typer.Option(metavar="N,N,...", help="How many adapters to load. Default: 1,8,32."),
    ] = None,
) -> Experiment:
    """Measure what it costs to keep many adapters loaded, and to switch, merge and mix them.

    The adapters are copies of the experiment's with changed weights, loaded through PEFT's own
    calls. What PEFT cannot do for a method is skipped, with the reason. In PEFT 0.22, only plain
    LoRA can be hot-swapped, and only that, GLoRA and RoAd can be mixed in a batch.

    Saves NAME.serving.json beside the experiment's own result.
    """
    if adapters is not None:
        words = adapters.strip("[]").replace(",", " ").split()
        # Any other word stays text, so that the check of the settings refuses it.
        counts = [int(word) if word.isdecimal() and len(word) < 10 else word for word in words]
        overrides = [*overrides, Layer("--adapters", {"adapter_counts": counts})]
    return of_experiment(load_one(path, overrides, trust_remote_code))


def of_experiment(given: Experiment) -> Experiment:
    """Returns the experiment with the arms of `serving`, one for each number of adapters."""
    warnings = list(given.warnings)
    if given.settings.torch_compile:
        warnings.append("torch_compile has no effect on serving, which runs uncompiled.")
    experiment = given.changed(arms=[ADAPTER], energy="off", quality=False, torch_compile=False)
    adapter = adapter_arm(experiment, "serving")
    merged = adapter.in_form(MERGED_IN_PLACE, transform=MERGED_IN_PLACE, optional=True)
    pools = [
        adapter.in_form(arm_with(count), optional=True, deferred=True)
        for count in experiment.settings.adapter_counts
        if count > 1
    ]
    arms = [ArmSpec(BASE), adapter, merged, *pools]
    return replace(experiment, command="serving", study_arms=arms, warnings=warnings)


STUDY = Study(
    plan=plan,
    analyse=analyse,
    view=StudyView(title="Serving many of {}", describe=describe, charts=charts),
    stages={
        "load_adapters": "loading the adapters",
        "operations": "timing loading, switching and merging",
        "mixed_check": "comparing a mixed batch with each adapter alone",
        "mixed_batch": "timing a mixed batch",
    },
    of_experiment=of_experiment,
    idle=("arms", "energy", *ENERGY, *QUALITY),
)
