"""What a study gives the command line, `check` and `report`."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import typer

from adapterbench.errors import InputError
from adapterbench.experiment import Experiment
from adapterbench.experiment.arms import ArmSpec
from adapterbench.experiment.idle import idle_on_the_command_line
from adapterbench.experiment.jsonfile import label
from adapterbench.experiment.paths import TRACKED, result_folder
from adapterbench.runner import Conduct, run_experiment
from adapterbench.runner.record import Analyse
from adapterbench.runner.saving import Outcome
from adapterbench.schema.messages import Report
from adapterbench.schema.result import Result
from adapterbench.storage.reading import read_result
from adapterbench.storage.routing import file_stem
from adapterbench.views.studies import StudyView

Folder = Annotated[
    str, typer.Argument(metavar="PATH", help="An experiment or an adapter's folder.")
]
Training = Annotated[
    bool, typer.Option("--training", help="Compare a training step in place of inference.")
]


@dataclass(frozen=True)
class Study:
    """Describes a command that has arms of its own: how to plan, run, analyse and show it."""

    plan: Callable[..., Experiment]
    """Takes the overrides, whether to trust remote code, and then the command's own arguments.

    Its docstring is the command's help.
    """
    analyse: Analyse
    view: StudyView
    stages: Mapping[str, str] = field(default_factory=dict)
    """What the progress line says for each stage that is the study's own."""
    of_experiment: Callable[[Experiment], Experiment] | None = None
    """Plans a study of one experiment again, so that `check` can find a stale result."""
    document: Callable[[Experiment, Outcome], dict[str, Any]] | None = None
    """What `--json` prints, if not the same as for a run."""
    passed: Callable[[Result], bool] = lambda result: True
    saved: bool = True
    follow_up: Callable[[Experiment, Outcome, Report, bool], Outcome] | None = None
    """Runs further workers after the first has finished."""
    conduct: Conduct | None = None
    """Replaces the single worker, in a study that starts all its workers itself."""
    refused: Callable[[Result], bool] = lambda result: False
    """Whether a part of its input was bad, although the rest ran."""
    idle: Sequence[str] = ("adapter_counts",)
    """The settings that the study ignores, apart from those that it warns of itself."""
    in_any_engine: bool = False
    """Whether its arms run as those of a plain run do, so that it needs no `passes.py`."""

    def paced(self, experiment: Experiment) -> Experiment:
        """Returns the experiment with the time budget that this study gets.

        A study that saves nothing is a rehearsal of a plain run, so it keeps a plain run's budget.
        """
        return experiment.with_long_budget() if self.saved else experiment

    def job(self, experiment: Experiment) -> str:
        """Returns the function that the worker runs, as "module:function"."""
        if self.in_any_engine:
            return experiment.engine.job
        return f"adapterbench.studies.{experiment.command}.passes:{experiment.command}"

    def run(self, experiment: Experiment, progress: Report, verbose: bool) -> Outcome:
        command = experiment.command
        if experiment.engine.served and not (self.in_any_engine or self.conduct):
            raise experiment.error("engine", f'{command} needs "transformers".')
        folder = result_folder(experiment.root, TRACKED)
        file = folder / f"{file_stem(experiment.name, command)}.json"
        stored = None
        with suppress(InputError):
            stored = read_result(file).run_info
        if self.saved and stored and stored.command != command:
            raise InputError(
                f"{label(file)}: is the result of another experiment, which {command} would "
                f"replace. Rename the folder that ends in .{command}, and its result."
            )
        job = self.conduct or self.job(experiment)
        warnings = [*experiment.warnings, *idle_on_the_command_line(experiment, self.idle)]
        experiment = replace(self.paced(experiment), warnings=warnings)
        outcome = run_experiment(experiment, progress, verbose, job, self.analyse, self.saved)
        return self.follow_up(experiment, outcome, progress, verbose) if self.follow_up else outcome


def section_document(section: str, outcome: Outcome) -> dict[str, Any]:
    """Returns a study's own section, with where it was saved and how the run ended."""
    result = outcome.result.to_dict()
    path = str(outcome.path) if outcome.path else None
    ending = {key: result["run_info"][key] for key in ("status", "error", "warnings")}
    return {**result[section], "path": path, **ending}


def require_threshold(percent: float | None) -> None:
    if percent is not None and not 0 <= percent < math.inf:
        raise InputError(f"--threshold {percent:g}: give a percentage, 0 or more.")


def adapter_arm(experiment: Experiment, command: str) -> ArmSpec:
    """Returns the arm of the experiment's adapter, or raises InputError if it has none."""
    if experiment.subject is None:
        raise InputError(f"{experiment.name}: has no adapter, which {command} needs. Add one.")
    return experiment.preset(experiment.subject)
