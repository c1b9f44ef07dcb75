"""`calibrate [PATH]`: its arms are a control, and controls with planted costs."""

from dataclasses import replace
from typing import Annotated

import typer

from adapterbench.errors import InputError
from adapterbench.experiment import Experiment, load_defaults, load_one
from adapterbench.experiment.arms import ArmSpec
from adapterbench.experiment.idle import ENERGY, QUALITY
from adapterbench.experiment.layers import Layer
from adapterbench.stats.samples import BASE
from adapterbench.studies.calibrate.analysis import analyse
from adapterbench.studies.calibrate.fresh_runs import measure_scatter
from adapterbench.studies.calibrate.recovery import PLANTED
from adapterbench.studies.calibrate.view import conclusion, describe
from adapterbench.studies.interface import Study
from adapterbench.views.studies import StudyView


def plan(
    overrides: list[Layer],
    trust_remote_code: bool,
    path: Annotated[
        str | None,
        typer.Argument(metavar="[PATH]", help="Use this experiment's model, prompts and settings."),
    ] = None,
    processes: Annotated[
        int | None,
        typer.Option(metavar="N", help="Do N fresh runs too. Later runs use their scatter."),
    ] = None,
) -> Experiment:
    """Show how small an overhead this machine can resolve.

    Times the base against a copy of itself, and against copies with planted costs of known size.
    Exits 1 if, beyond chance, a planted cost is missed or a false one is found.
    """
    if processes is not None and not 3 <= processes <= 100:
        raise InputError(f"--processes {processes}: give from 3 to 100. Six or more are best.")
    given = (
        load_one(path, overrides, trust_remote_code)
        if path
        else load_defaults(overrides, trust_remote_code)
    )
    planted = [ArmSpec(name, deferred=True) for name in PLANTED]
    arms = [given.preset(BASE), given.preset("control"), *planted]
    return replace(
        given,
        name="calibrate",
        folder=None,
        command="calibrate",
        adapter=None,
        study_arms=arms,
        options={"given": given, "processes": processes},
    )


STUDY = Study(
    plan=plan,
    analyse=analyse,
    view=StudyView(describe=describe, conclusion=conclusion),
    stages={"sizing": "sizing the planted costs"},
    document=lambda experiment, outcome: outcome.result.to_dict()["calibration"],
    passed=lambda result: bool(result.calibration and result.calibration.passed),
    saved=False,
    follow_up=measure_scatter,
    idle=("adapter_counts", "arms", "energy", *ENERGY, *QUALITY),
)
