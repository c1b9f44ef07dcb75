"""A study is a command that measures arms of its own. This is what all studies share."""

import inspect
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import typer

from adapterbench.commands import options
from adapterbench.commands.outcomes import OutcomeView, exit_status, remark, say_what_was_replaced
from adapterbench.commands.repeating import repeatable
from adapterbench.errors import InputError
from adapterbench.experiment.arms import ArmSpec
from adapterbench.experiment.engine import engine_of
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.idle import idle_on_the_command_line
from adapterbench.experiment.paths import TRACKED, result_folder
from adapterbench.files import label
from adapterbench.jsonfile import encode
from adapterbench.runner import Conduct, run_experiment
from adapterbench.runner.record import Analyse
from adapterbench.runner.saving import Outcome
from adapterbench.runner.selection import Selection
from adapterbench.schema.events import Report
from adapterbench.schema.result import Result
from adapterbench.settings.layers import parse_assignments
from adapterbench.storage.naming import with_result_name
from adapterbench.storage.privacy import for_saving
from adapterbench.storage.reading import read_result
from adapterbench.storage.routing import file_stem
from adapterbench.views.document import Block, Heading, Items
from adapterbench.views.markdown import markdown
from adapterbench.views.progress import ProgressView
from adapterbench.views.summary import StudyView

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
    """Whether the result meets the study's own test. If not, the command exits 1."""
    saved: bool = True
    """Whether the result is written to a file."""
    follow_up: Callable[[Experiment, Outcome, Report, bool], Outcome] | None = None
    """Runs further workers after the first has finished. Its last argument is `verbose`."""
    conduct: Conduct | None = None
    """Replaces the single worker, in a study that starts all its workers itself."""
    refused: Callable[[Result], bool] = lambda result: False
    """Whether a part of its input was bad, although the rest ran."""
    idle: Sequence[str] = ("adapter_counts",)
    """The settings that the study ignores, apart from those that it warns of itself."""
    runs_the_engines_job: bool = False
    """Whether its arms run as those of a plain run do, so that it needs no `passes.py`.

    That file, in a study's folder, holds the function that the worker process runs.
    """

    def paced(self, experiment: Experiment) -> Experiment:
        """Returns the experiment with the time budget that this study gets.

        A study that saves nothing is a rehearsal of a plain run, so it keeps a plain run's budget.
        """
        return experiment.with_long_budget() if self.saved else experiment

    def job(self, experiment: Experiment) -> str:
        """Returns the function that the worker runs, as "module:function"."""
        if self.runs_the_engines_job:
            return engine_of(experiment).job
        return f"adapterbench.commands.{experiment.command}.passes:{experiment.command}"

    def as_command(self) -> Callable[..., None]:
        """Returns the study's command, with its own arguments and the options that all share."""
        return _command_for(self)

    def run(self, experiment: Experiment, progress: Report, verbose: bool) -> Outcome:
        """Runs a planned experiment, unless its result would replace that of another command."""
        command = experiment.command
        # A study that starts its own workers has checked the engine of each experiment.
        if not (self.conduct or engine_of(experiment).supports(command)):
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


def _command_for(study: Study) -> Callable[..., None]:
    def command(
        *,
        context: typer.Context,
        assignments: options.Assignments = None,
        keep_text: options.KeepText = False,
        as_markdown: options.AsMarkdown = False,
        as_json: options.AsJson = False,
        verbose: options.Verbose = False,
        trust_remote_code: options.TrustRemoteCode = False,
        **arguments: Any,
    ) -> None:
        options.require_one_format(as_json, as_markdown)
        overrides = parse_assignments(assignments or [])
        experiment = with_result_name(study.plan(overrides, trust_remote_code, **arguments))
        experiment = replace(experiment, keeps_text=keep_text, command_line=repeatable(context.obj))
        for arm in experiment.arms:
            if arm.skipped and not arm.form_of:
                remark(f"Error: {arm.skipped}")
        with ProgressView.of(study.paced(experiment), verbose, study.stages) as progress:
            outcome = study.run(experiment, progress, verbose)
        if outcome.bad_input and not study.saved:
            raise InputError(outcome.result.run_info.error)
        selection = Selection([experiment], refused={}, is_suite=False)
        # Markdown needs stdout to itself, just as JSON does.
        view = OutcomeView(selection, as_json=as_json or as_markdown, verbose=verbose)
        view.add(outcome)
        if as_markdown:
            say_what_was_replaced([outcome])
            sys.stdout.write(markdown(_blocks(study.view, for_saving(outcome.result))))
        elif as_json and study.document:
            say_what_was_replaced([outcome])
            sys.stdout.write(encode(study.document(experiment, outcome)))
        else:
            view.finish()
        failed = options.SUCCESS if study.passed(outcome.result) else options.FAILED
        refused = options.BAD_INPUT if study.refused(outcome.result) else options.SUCCESS
        raise typer.Exit(max(exit_status(outcome), failed, refused))

    # typer reads the options from the signature. It must not see the first two parameters of
    # `plan`, which `command` passes itself, or the `**arguments` of `command`.
    own = list(inspect.signature(study.plan).parameters.values())[2:]
    shared = list(inspect.signature(command).parameters.values())[:-1]
    vars(command)["__signature__"] = inspect.Signature([*own, *shared])
    command.__doc__ = study.plan.__doc__
    return command


def _blocks(view: StudyView, result: Result) -> Iterator[Block]:
    """Yields what `--markdown` prints."""
    run = result.run_info
    yield Heading(view.heading(result))
    yield from view.blocks(result)
    notes = [run.error, *run.warnings] if run.error else list(run.warnings)
    if notes:
        yield Items(notes)
