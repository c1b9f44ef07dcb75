"""`check [PATH...]` prints the errors and warnings that `Checker` finds."""

import sys
from dataclasses import asdict
from typing import Annotated

import typer

from adapterbench.commands import STUDIES, options, study_named
from adapterbench.commands.check.checker import Checker
from adapterbench.jsonfile import encode
from adapterbench.runner.selection import whole_suite
from adapterbench.views.progress import ProgressView
from adapterbench.views.text import console, counted, say


def command(
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PATH...]", help="Experiment folders. Default: the whole suite."),
    ] = None,
    changed: options.Changed = None,
    as_json: options.AsJson = False,
    verbose: options.Verbose = False,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """List every problem of experiments, without downloading weights or timing anything.

    Exits 2 if there is an error. Missing, stale and orphaned results are only warnings. Nothing is
    run, so a method can still fail when it generates.

    A result is stale once its settings, inputs, adapter, weights or tokenizer have changed. So it
    is with another version of PEFT, transformers, torch or their like, and with a new version of
    adapterbench's method. More samples, or another timeout, leave it current.

    --json prints errors, warnings, the folders checked, and those not_built for lack of weights.
    """

    studies = {name: study_named(name) for name in STUDIES}
    remakers = {name: s.of_experiment for name, s in studies.items() if s and s.of_experiment}
    with ProgressView(console(stderr=True), "check", plain=verbose) as progress:
        checker = Checker(trust_remote_code=trust_remote_code, verbose=verbose, progress=progress)
        found = checker.check(paths or whole_suite(), changed, remakers)
    if as_json:
        sys.stdout.write(encode(asdict(found)))
    else:
        for warning in found.warnings:
            say(f"Warning: {warning}", "yellow")
        for error in found.errors:
            say(f"Error: {error}", "red")
        if found.not_built:
            names = ", ".join(found.not_built)
            say(f"Only fields and targets were checked where building needs weights: {names}")
        counts = f"{counted(len(found.errors), 'error')}, {counted(len(found.warnings), 'warning')}"
        say(f"Checked {counted(len(found.checked), 'experiment')}: {counts}.", "bold")
    raise typer.Exit(options.BAD_INPUT if found.errors else options.SUCCESS)
