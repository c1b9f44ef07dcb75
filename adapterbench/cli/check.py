"""`run.py check [PATH...]`"""

import sys
from dataclasses import asdict
from typing import Annotated

import typer

from adapterbench.cli import options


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

    Exits 2 if there is an error. Missing, stale and orphaned results are only warnings.
    """
    from adapterbench.check import Checker
    from adapterbench.runner.selection import whole_suite
    from adapterbench.schema.encode import encode
    from adapterbench.views.progress import saying
    from adapterbench.views.text import console, counted, printable

    with saying(console(stderr=True), "checking", plain=verbose) as progress:
        found = Checker(trust_remote_code, verbose, progress).check(paths or whole_suite(), changed)
    if as_json:
        sys.stdout.write(encode(asdict(found)))
    else:
        screen = console()
        for kind, lines, style in (
            ("Warning", found.warnings, "yellow"),
            ("Error", found.errors, "red"),
        ):
            for line in lines:
                screen.print(printable(f"{kind}: {line}"), style=style, soft_wrap=True)
        if found.not_built:
            names = ", ".join(found.not_built)
            note = f"Only fields and targets were checked where building needs weights: {names}"
            screen.print(printable(note), soft_wrap=True)
        counts = f"{counted(len(found.errors), 'error')}, {counted(len(found.warnings), 'warning')}"
        screen.print(
            f"Checked {counted(len(found.checked), 'experiment')}: {counts}.", style="bold"
        )
    raise typer.Exit(options.BAD_INPUT if found.errors else options.SUCCESS)
