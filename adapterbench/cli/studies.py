"""`run.py explain PATH` and `run.py serving PATH`"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from adapterbench.cli import options
from adapterbench.cli.run import exit_status

if TYPE_CHECKING:
    from adapterbench.experiment.layers import Layer
    from adapterbench.schema.result import Command

Folder = Annotated[
    str, typer.Argument(metavar="PATH", help="An experiment or an adapter's folder.")
]


def explain(
    path: Folder,
    try_compiling: Annotated[
        bool, typer.Option("--compile", help="Also try torch.compile, which can take minutes.")
    ] = False,
    assignments: options.Assignments = None,
    as_json: options.AsJson = False,
    verbose: options.Verbose = False,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Say where an adapter's overhead comes from, and measure the remedies.

    Saves NAME.explain.json beside the experiment's own result, and a trace for Perfetto.
    """
    from adapterbench.experiment.layers import parse_assignments

    overrides = parse_assignments(assignments or [])
    overrides += parse_assignments(["torch_compile=true"] * try_compiling, "--compile")
    _study("explain", path, overrides, as_json, verbose, trust_remote_code)


def serving(
    path: Folder,
    adapters: Annotated[
        str | None,
        typer.Option(metavar="N,N,...", help="How many adapters to load. Default: 1,8,32."),
    ] = None,
    assignments: options.Assignments = None,
    as_json: options.AsJson = False,
    verbose: options.Verbose = False,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Measure what it costs to keep many adapters loaded, and to switch, merge and mix them.

    Saves NAME.serving.json beside the experiment's own result.
    """
    from adapterbench.experiment.layers import Layer, parse_assignments

    overrides = parse_assignments(assignments or [])
    if adapters is not None:
        words = adapters.strip("[]").replace(",", " ").split()
        counts = [int(word) if word.isdecimal() and len(word) < 10 else word for word in words]
        overrides.append(Layer("--adapters", {"adapter_counts": counts}))
    _study("serving", path, overrides, as_json, verbose, trust_remote_code)


def _study(
    command: "Command",
    path: str,
    overrides: Sequence["Layer"],
    as_json: bool,
    verbose: bool,
    trust_remote_code: bool,
) -> None:
    from adapterbench.experiment import load_one
    from adapterbench.runner.selection import Selection

    study = load_one(path, overrides, trust_remote_code).as_study(command)

    from adapterbench.cli.outcomes import OutcomeView
    from adapterbench.runner.studies import run_study
    from adapterbench.views.progress import ProgressView
    from adapterbench.views.text import console

    with ProgressView(console(stderr=True), study.name, verbose) as progress:
        outcome = run_study(study, progress, verbose)
    view = OutcomeView(Selection([study], {}, is_suite=False), as_json)
    view.add(outcome)
    view.finish()
    raise typer.Exit(exit_status(outcome))
