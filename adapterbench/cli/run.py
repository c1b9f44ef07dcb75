"""`run.py PATH...`"""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from adapterbench.cli import options

if TYPE_CHECKING:
    from adapterbench.launch import Outcome


def command(
    paths: Annotated[
        list[str],
        typer.Argument(metavar="PATH...", help="Experiment folders, or folders above some."),
    ],
    assignments: options.Assignments = None,
    as_json: options.AsJson = False,
    verbose: options.Verbose = False,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Measure what a PEFT adapter costs at inference, against its base model.

    An experiment is a folder with an adapter_config.json, such as experiments/lora/llama-r8.

    \b
    Other commands, each with its own --help:
      calibrate [PATH]   Show how small an overhead this machine can resolve.

    Exit status: 0 success, 1 a failed run, 2 bad input, 130 interrupted.
    """
    from adapterbench.experiment import load_experiment
    from adapterbench.experiment.layers import parse_assignments
    from adapterbench.experiment.suite import find_experiments

    overrides = parse_assignments(assignments or [])
    # All are read before any is run, so that a slip in the last does not cost the wait.
    experiments = [
        load_experiment(f, overrides, trust_remote_code) for f in find_experiments(paths)
    ]

    from adapterbench.launch import run_experiment
    from adapterbench.results.encode import encode
    from adapterbench.views.progress import ProgressView
    from adapterbench.views.text import console

    outcomes: list[Outcome] = []
    for experiment in experiments:
        with ProgressView(console(stderr=True), experiment.name, plain=verbose) as progress:
            outcome = run_experiment(experiment, progress, verbose)
        outcomes.append(outcome)
        _show(experiment.name, outcome, as_json, after_another=len(outcomes) > 1)
        if outcome.interrupted:
            break
    if as_json:
        results = [{"path": o.path and str(o.path), **o.result.to_dict()} for o in outcomes]
        sys.stdout.write(encode({"results": results}))
    raise typer.Exit(max(map(_exit_status, outcomes)))


def _show(name: str, outcome: "Outcome", as_json: bool, after_another: bool) -> None:
    from adapterbench.experiment.jsonfile import label
    from adapterbench.results.encode import encode
    from adapterbench.views.terminal import show_summary
    from adapterbench.views.text import console, printable

    run = outcome.result.run_info
    screen = console(stderr=as_json or run.status != "success")
    if after_another:
        screen.print()
    if outcome.bad_input:
        screen.print(printable(f"Error: {run.error}"), soft_wrap=True)
    elif not as_json or run.status != "success":
        show_summary(screen, name, outcome.result)
    if outcome.save_error:
        message = f"The result could not be written where it belongs ({outcome.save_error})."
        console(stderr=True).print(printable(message), soft_wrap=True)
    if outcome.path:
        screen.print(printable(f"Saved:   {label(outcome.path)}"), soft_wrap=True)
    elif not as_json:
        console(stderr=True).print("No other folder took it either, so it follows on stdout.")
        sys.stdout.write(encode(outcome.result.to_dict()))


def _exit_status(outcome: "Outcome") -> int:
    if outcome.interrupted:
        return options.INTERRUPTED
    if outcome.bad_input:
        return options.BAD_INPUT
    succeeded = outcome.result.run_info.status == "success" and not outcome.save_error
    return options.SUCCESS if succeeded else options.FAILED
