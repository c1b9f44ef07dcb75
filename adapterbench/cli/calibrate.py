"""`run.py calibrate [PATH]`"""

import sys
from typing import Annotated

import typer

from adapterbench.cli import options


def command(
    path: Annotated[
        str | None,
        typer.Argument(metavar="[PATH]", help="Use this experiment's model, prompts and settings."),
    ] = None,
    assignments: options.Assignments = None,
    as_json: options.AsJson = False,
    verbose: options.Verbose = False,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Show how small an overhead this machine can resolve.

    Times the base against a copy of itself, and against copies with planted costs of known size.
    Exits 1 if, beyond chance, a planted cost is missed or a false one is found. Saves nothing.
    """
    from adapterbench.experiment import load_defaults, load_one
    from adapterbench.experiment.layers import parse_assignments

    overrides = parse_assignments(assignments or [])
    experiment = (
        load_one(path, overrides, trust_remote_code)
        if path
        else load_defaults(overrides, trust_remote_code)
    )

    from adapterbench.runner.calibration import run_calibration
    from adapterbench.schema.encode import encode
    from adapterbench.studies.calibrate.view import show_calibration
    from adapterbench.views.progress import ProgressView
    from adapterbench.views.text import console

    with ProgressView(console(stderr=True), "calibrate", plain=verbose) as progress:
        calibration = run_calibration(experiment, progress, verbose)
    if as_json:
        sys.stdout.write(encode(calibration.model_dump(mode="json")))
    else:
        show_calibration(console(stderr=bool(calibration.error)), calibration)
    raise typer.Exit(options.SUCCESS if calibration.passed else options.FAILED)
