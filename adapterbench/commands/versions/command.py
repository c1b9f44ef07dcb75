"""`versions PATH... --old SPEC [--new SPEC]`"""

from dataclasses import replace
from typing import Annotated

import typer

from adapterbench.commands.study import Study, Training, require_threshold, section_document
from adapterbench.commands.versions.pairing import (
    VersionRun,
    describe_as_whole,
    idle_here,
    knowing_the_methods_of,
    standing_for,
    why_not_comparable,
)
from adapterbench.commands.versions.sources import resolve
from adapterbench.commands.versions.suite import VersionSuite
from adapterbench.commands.versions.view import charts, conclusion, describe
from adapterbench.errors import InputError
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.sweep import parse_sweeps
from adapterbench.experiment.training import as_training
from adapterbench.files import digest, safe_name
from adapterbench.runner.selection import select
from adapterbench.schema.events import Measurements
from adapterbench.schema.result import Result
from adapterbench.schema.versions import ExperimentChange, Versions
from adapterbench.settings.layers import Layer
from adapterbench.storage.fingerprint import without_local_paths
from adapterbench.views.summary import StudyView


def plan(
    overrides: list[Layer],
    trust_remote_code: bool,
    paths: Annotated[
        list[str],
        typer.Argument(metavar="PATH...", help="Experiment folders, or folders above some."),
    ],
    old: Annotated[
        str, typer.Option(metavar="SPEC", help="A release (0.21.0), a folder, or FOLDER@REF.")
    ],
    new: Annotated[
        str | None, typer.Option(metavar="SPEC", help="Like --old. Default: the installed PEFT.")
    ] = None,
    affected: Annotated[
        bool, typer.Option("--affected", help="Only experiments that run a file that differs.")
    ] = False,
    threshold: Annotated[
        float, typer.Option(metavar="PERCENT", help="The rise in time that is a regression.")
    ] = 1.0,
    training: Training = False,
) -> Experiment:
    """Say what a change to PEFT did, with both versions in one lockstep.

    A folder is taken as it stands, uncommitted edits included, and is never changed. Its code runs
    on your machine. Both sides use the installed torch and transformers. An untrained adapter gets
    seeded noise first, since it would otherwise give the base's output with any code.

    It is a regression if the new PEFT takes longer than --threshold allows, gives another output,
    fails, or needs over 1% and 1 MiB more tensor memory. So it is if injecting, loading or merging
    takes over 50 ms and 25% longer. With --training, loss and gradients may differ by 0.1%.

    The intervals are widened for the number of experiments. Each first gets half of its time
    budget, and the time left over goes to those that are still unsure.

    Exits 1 on a regression, and if an experiment could not be judged.
    """
    require_threshold(threshold)
    if affected and training:
        raise InputError(
            "--affected does not work with --training, since it finds only the files that "
            "inference runs. Drop --affected, and name the experiments, such as experiments/ia3."
        )
    sources = [resolve("--old", old), resolve("--new", new)]
    with knowing_the_methods_of(sources):
        selection = select(
            paths,
            overrides,
            parse_sweeps([]),
            changed=None,
            trust_remote_code=trust_remote_code,
            for_training=training,
        )
    runs = []
    set_aside = [
        ExperimentChange(name=name, error=error, bad_input=True)
        for name, error in selection.refused.items()
    ]
    for experiment in selection.experiments:
        if reason := why_not_comparable(experiment, training):
            set_aside.append(ExperimentChange(name=experiment.name, skipped=reason))
        else:
            ready = as_training(experiment) if training else experiment
            warnings = [*ready.warnings, *idle_here(ready, "versions")]
            runs.append(VersionRun(replace(ready, warnings=warnings), sources))
    names = [experiment.name for experiment in selection.experiments]
    subject = names[0] if len(names) == 1 else f"{len(names)}-experiments-{digest(names)[:4]}"
    name = f"{subject}+{safe_name('-to-'.join(source.about.name for source in sources))}"
    if training:
        name += "+training"
    suite = VersionSuite(
        sources=sources, runs=runs, set_aside=set_aside, threshold=threshold, only_affected=affected
    )
    return replace(
        standing_for(selection.experiments, "versions", name),
        warnings=selection.notes,
        trains=training,
        options=suite,
    )


def _analyse(experiment: Experiment, measured: Measurements, result: Result) -> None:
    section = experiment.options_as(VersionSuite).section().model_dump()
    result.versions = Versions(**without_local_paths(section, experiment.root))
    describe_as_whole(result, (change.model_id for change in result.versions.experiments))


def _changes(result: Result) -> list[ExperimentChange]:
    return result.versions.experiments if result.versions else []


STUDY = Study(
    plan=plan,
    analyse=_analyse,
    view=StudyView(
        title="PEFT versions: {}",
        describe=describe,
        charts=charts,
        conclusion=conclusion,
        has_own_times=True,
    ),
    stages={"tracing": "finding the files that it runs"},
    document=lambda experiment, outcome: section_document("versions", outcome),
    passed=lambda result: result.versions is not None and result.versions.passed is True,
    conduct=lambda experiment, *rest: experiment.options_as(VersionSuite).conduct(*rest),
    refused=lambda result: any(change.bad_input for change in _changes(result)),
)
