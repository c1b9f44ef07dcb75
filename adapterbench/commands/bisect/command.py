"""`bisect PATH --repo FOLDER --good REF --bad REF`"""

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from adapterbench.commands.bisect.search import Search
from adapterbench.commands.bisect.view import conclusion, describe
from adapterbench.commands.study import Folder, Study, section_document
from adapterbench.commands.versions.pairing import (
    describe_as_whole,
    idle_here,
    knowing_the_methods_of,
    standing_for,
    why_not_comparable,
)
from adapterbench.commands.versions.sources import Source, at_ref
from adapterbench.errors import InputError
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.loading import load_one
from adapterbench.experiment.suite import absolute
from adapterbench.schema.events import Measurements
from adapterbench.schema.result import Result
from adapterbench.schema.versions import Aspect, Bisection
from adapterbench.settings.layers import Layer
from adapterbench.storage.fingerprint import without_local_paths
from adapterbench.storage.naming import with_result_name
from adapterbench.storage.repository import repository
from adapterbench.views.summary import StudyView


def plan(
    overrides: list[Layer],
    trust_remote_code: bool,
    path: Folder,
    repo: Annotated[str, typer.Option(metavar="FOLDER", help="A clone of PEFT. It is only read.")],
    good: Annotated[str, typer.Option(metavar="REF", help="A commit from before the change.")],
    bad: Annotated[str, typer.Option(metavar="REF", help="A commit from after the change.")],
    by: Annotated[
        Aspect | None,
        typer.Option(
            metavar="WHAT",
            help="Follow time, output or memory. Default: the first of these to differ.",
        ),
    ] = None,
) -> Experiment:
    """Find the commit of PEFT that changed an experiment's time, output or memory.

    It checks that the two ends differ, and then times each commit against --good in one lockstep. A
    commit that fails or stays unsure is skipped. The answer must make a quarter of the whole change
    against its own parent.

    After Ctrl-C, the same command goes on where it stopped. Exits 1 if it could not tell, and then
    gives the range.
    """
    folder = absolute(repo)
    if not os.path.isdir(folder):
        raise InputError(f"--repo {repo}: no such folder. Name a clone of PEFT.")
    ends = _end(folder, "--good", good), _end(folder, "--bad", bad)
    first = str(ends[0].about.commit)
    last = str(ends[1].about.commit)
    with repository(folder) as history:
        if not history.git.rev_list("-1", f"{first}..{last}"):
            raise InputError(
                f"--bad {bad}: does not come after --good {good}. Name a later commit."
            )
    with knowing_the_methods_of(ends):
        experiment = with_result_name(load_one(path, overrides, trust_remote_code))
    if reason := why_not_comparable(experiment):
        raise InputError(f"{path}: cannot be bisected: {reason}.")
    if by == "output" and not experiment.settings.quality:
        raise experiment.error("quality", "is off, and --by output needs it. Turn it on.")
    found = Bisection(
        good=first, bad=last, good_ref=ends[0].about.ref, bad_ref=ends[1].about.ref, by=by
    )
    return replace(
        standing_for([experiment], "bisect", f"{experiment.name}+{first[:9]}-to-{last[:9]}"),
        warnings=[*experiment.warnings, *idle_here(experiment, "bisect")],
        options=Search(experiment, folder, ends, found),
    )


def _end(folder: Path, option: str, ref: str) -> Source:
    """Returns the copy of PEFT at one end of the range. An error names the option at fault."""
    try:
        return at_ref(folder, ref, f"{option} {ref}")
    except InputError as error:
        raise InputError(f"{option} {ref}: {error}") from error


def _analyse(experiment: Experiment, measured: Measurements, result: Result) -> None:
    section = experiment.options_as(Search).found.model_dump()
    result.bisection = found = Bisection(**without_local_paths(section, experiment.root))
    found.reason = found.reason or result.run_info.error
    describe_as_whole(result, [])


STUDY = Study(
    plan=plan,
    analyse=_analyse,
    view=StudyView(
        title="Bisection: {}", describe=describe, conclusion=conclusion, has_own_times=True
    ),
    document=lambda experiment, outcome: section_document("bisection", outcome),
    passed=lambda result: bool(result.bisection and result.bisection.commit),
    conduct=lambda experiment, *rest: experiment.options_as(Search).conduct(*rest),
)
