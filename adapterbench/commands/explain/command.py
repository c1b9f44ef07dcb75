"""`explain PATH`: its arms are the adapter and the forms of it that may be faster."""

from dataclasses import replace
from typing import Annotated

import typer

from adapterbench.commands.explain.analysis import analyse
from adapterbench.commands.explain.view import charts, describe
from adapterbench.commands.study import Folder, Study, adapter_arm
from adapterbench.experiment.arms import ADAPTER, ArmSpec
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.idle import ANSWERS, ENERGY
from adapterbench.experiment.loading import load_one
from adapterbench.settings.forms import form_named
from adapterbench.settings.layers import Layer
from adapterbench.stats.samples import BASE
from adapterbench.views.summary import StudyView

_ON_REQUEST = "it takes minutes, so it is tried only with --compile"


def plan(
    overrides: list[Layer],
    trust_remote_code: bool,
    path: Folder,
    try_compiling: Annotated[
        bool, typer.Option("--compile", help="Also try torch.compile, which can take minutes.")
    ] = False,
) -> Experiment:
    """Say where an adapter's overhead comes from, and measure the remedies.

    It times the adapted modules in lockstep with the base's, and counts the operators that the
    adapter adds. Then it tries what applies: merging, the base's dtype, DoRA's cache, and any form
    that the setting arms names. Only a remedy whose interval shows a gain is advised.

    Saves NAME.explain.json beside the experiment's own result, and a trace for Perfetto.
    """
    flags = [Layer("--compile", {"torch_compile": True})] if try_compiling else []
    return of_experiment(load_one(path, [*overrides, *flags], trust_remote_code))


def of_experiment(experiment: Experiment) -> Experiment:
    """Returns the experiment with the base, the adapter and the remedies as its arms."""
    if "control" in experiment.settings.arms or "unquantized" in experiment.settings.arms:
        warning = str(experiment.error("arms", "explain takes only forms of the adapter from it."))
        experiment = replace(experiment, warnings=[*experiment.warnings, warning])
    forms = list(filter(form_named, experiment.settings.arms))
    experiment = experiment.changed(arms=[ADAPTER, "merged", *forms], energy="off", quality=True)
    adapter = replace(adapter_arm(experiment, "explain"), compiled=False)
    transforms = ["merged", "base_dtype"]
    if adapter.adapter and adapter.adapter.config.get("use_dora"):
        transforms.append("dora_cached")
    remedies = [adapter.in_form(name, transform=name, optional=True) for name in transforms]
    remedies += (replace(experiment.preset(name), compiled=False) for name in forms)
    skipped = None if experiment.settings.torch_compile else _ON_REQUEST
    remedies.append(adapter.in_form("compiled", compiled=True, optional=True, skipped=skipped))
    return replace(experiment, command="explain", study_arms=[ArmSpec(BASE), adapter, *remedies])


STUDY = Study(
    plan=plan,
    analyse=analyse,
    view=StudyView(title="Why {} costs what it does", describe=describe, charts=charts),
    stages={"attribution": "timing the modules", "profile": "counting and profiling the operators"},
    of_experiment=of_experiment,
    idle=("adapter_counts", "energy", *ENERGY, "quality", *ANSWERS, "general_text"),
)
