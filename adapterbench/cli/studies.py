"""The command of a study: its own arguments, and the options that all studies share."""

import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import typer

from adapterbench.cli import options
from adapterbench.cli.outcomes import OutcomeView, remark
from adapterbench.cli.run import exit_status
from adapterbench.errors import InputError
from adapterbench.experiment.layers import parse_assignments
from adapterbench.runner.selection import Selection
from adapterbench.schema.encode import encode
from adapterbench.schema.result import Result
from adapterbench.storage.naming import with_result_name
from adapterbench.studies.interface import Study
from adapterbench.views.document import Block, Heading, Items
from adapterbench.views.markdown import markdown
from adapterbench.views.progress import ProgressView
from adapterbench.views.studies import StudyView


def command_for(study: Study) -> Callable[..., None]:
    def command(
        assignments: options.Assignments = None,
        as_markdown: options.AsMarkdown = False,
        as_json: options.AsJson = False,
        verbose: options.Verbose = False,
        trust_remote_code: options.TrustRemoteCode = False,
        **arguments: Any,
    ) -> None:
        options.require_one_format(as_json, as_markdown)
        overrides = parse_assignments(assignments or [])
        experiment = with_result_name(study.plan(overrides, trust_remote_code, **arguments))
        for arm in experiment.arms:
            if arm.skipped and not arm.variant_of:
                remark(f"Error: {arm.skipped}")
        with ProgressView.of(study.paced(experiment), verbose, study.stages) as progress:
            outcome = study.run(experiment, progress, verbose)
        if outcome.bad_input and not study.saved:
            raise InputError(outcome.result.run_info.error)
        selection = Selection([experiment], refused={}, is_suite=False)
        view = OutcomeView(selection, as_json=as_json or as_markdown, verbose=verbose)
        view.add(outcome)
        if as_markdown:
            sys.stdout.write(markdown(_blocks(study.view, outcome.result)))
        elif as_json and study.document:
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
    run = result.run_info
    yield Heading(view.heading(result))
    yield from view.blocks(result)
    notes = [run.error, *run.warnings] if run.error else list(run.warnings)
    if notes:
        yield Items(notes)
