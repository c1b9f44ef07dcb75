"""`calibrate [PATH]`: its arms, the fresh runs of `--processes`, and what it shows."""

from dataclasses import replace
from typing import Annotated

import typer

from adapterbench.commands.calibrate.analysis import PLANTED, CalibrateOptions, analyse
from adapterbench.commands.study import Study
from adapterbench.errors import InputError
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.arms import ADAPTER, ArmSpec
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.idle import ENERGY, QUALITY
from adapterbench.experiment.loading import load_defaults, load_one
from adapterbench.runner import run_experiment
from adapterbench.runner.saving import Outcome
from adapterbench.schema.commands import Recovery
from adapterbench.schema.events import Report
from adapterbench.schema.generation import ArmResult
from adapterbench.schema.result import Result
from adapterbench.schema.sections import BetweenRuns
from adapterbench.settings.layers import Layer
from adapterbench.stats.estimate import Estimate, measured_allowance
from adapterbench.stats.samples import BASE
from adapterbench.storage.allowances import save_allowance
from adapterbench.views.document import Block, Grid, Paragraph
from adapterbench.views.summary import StudyView
from adapterbench.views.text import MISSING, interval, percent

_JOB = "adapterbench.commands.calibrate.passes:one_fresh_run"
# DoRA's overhead is large, which reveals the part of the scatter that grows with the overhead.
_DORA = AdapterSpec(
    source="calibrate", config={"peft_type": "LORA", "use_dora": True}, weights=None
)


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

    Times the base against a copy of itself, and against copies with planted costs of 2% and 10%.
    Exits 1 if, beyond chance, a planted cost is missed or a false one is found.

    With --processes, the scatter between fresh runs is measured and kept in the cache, under
    between-runs/. Later intervals on this machine use it. Delete that file to go back.

    --json prints the keys of a result's calibration.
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
        options=CalibrateOptions(given, processes),
    )


def measure_scatter(
    experiment: Experiment, outcome: Outcome, progress: Report, verbose: bool
) -> Outcome:
    """Does the fresh runs of `--processes`, and saves their scatter for later runs to allow for."""
    calibration = outcome.result.calibration
    options = experiment.options_as(CalibrateOptions)
    given = options.given
    if calibration is None or calibration.error or not options.processes:
        return outcome
    repeated = replace(given, adapter=given.adapter or _DORA).changed(arms=["control", ADAPTER])
    estimates: dict[str, list[Estimate]] = {name: [] for name in repeated.settings.arms}
    for _ in range(options.processes):
        run = run_experiment(repeated, progress, verbose, _JOB, save=False)
        if run.interrupted:
            raise KeyboardInterrupt
        for name, so_far in estimates.items():
            if (
                estimate := run.result.generation_info.arms.get(name, ArmResult()).estimate
            ) is None:
                why = run.result.run_info.error or "too few samples. Raise num_inference_runs."
                calibration.passed = False
                calibration.advice[0] = f"A fresh run gave no interval: {why}"
                return outcome
            so_far.append(estimate)
    allowance = measured_allowance(*estimates.values())
    calibration.between_runs = BetweenRuns(**allowance._asdict())
    try:
        save_allowance(calibration.hardware, allowance)
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}. Set ADAPTERBENCH_CACHE.") from error
    return outcome


def conclusion(result: Result) -> str | None:
    found = result.calibration
    if not found or not found.smallest_detectable_pct or found.error:
        return None
    if not found.passed:
        return "Failed: a recovered cost is further from the planted one than chance allows."
    smallest = found.smallest_detectable_pct
    return (
        f"Passed. If an adapter costs {smallest:.1f}% on every token, a run with these settings "
        "would detect that four times in five."
    )


def describe(result: Result) -> list[Block]:
    found = result.calibration
    if found is None or found.error:
        return []
    headings = ["Cost", "Planted", "Recovered", "95% interval", "Check"]
    blocks: list[Block] = [Grid(headings, [_row(check) for check in found.checks])]
    blocks.append(
        Paragraph(
            "The control is a copy of the base. A check is ok if what was recovered agrees with "
            "what was planted, however wide its interval. A cost on few steps is harder to see "
            "than one on every token."
        )
    )
    blocks.append(Paragraph(found.advice[0]))
    if scatter := found.between_runs:
        blocks.append(
            Paragraph(
                f"{scatter.processes} fresh runs scatter by {scatter.points:.2f} points and "
                f"{scatter.share:.1%} of the overhead. Later runs on this machine allow for that."
            )
        )
    return blocks


def _row(check: Recovery) -> list[str]:
    if not check.overhead_ci_pct:
        outcome = MISSING
    elif check.passed:
        outcome = "ok"
    elif check.planted_pct:
        outcome = "missed"
    else:
        outcome = "false cost"
    return [
        check.name,
        percent(check.planted_pct),
        percent(check.overhead_pct),
        interval(check.overhead_ci_pct),
        outcome,
    ]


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
