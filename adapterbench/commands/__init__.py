"""The commands. Each is a folder here, whose `command.py` reads its arguments.

Start with `run.py`, the plain run, which needs no command's name. A study is a command that
measures arms (models under comparison) of its own, and `study.py` is what all studies share.
`options.py` has the common options, and `outcomes.py` prints how a run ended.

A command is imported only when it is used, so that `--help` need not wait for numpy and pydantic.
"""

import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from adapterbench.commands.study import Study
    from adapterbench.schema.result import Result
    from adapterbench.views.summary import StudyView

STUDIES = {
    "compare": ("PATH PATH...", "Say which of several adapters to choose."),
    "ship": ("PATH", "Say in which form to deploy an adapter, and write it."),
    "verify": ("PATH", "Say whether a server runs the model that was trained."),
    "versions": ("PATH...", "Say what a change did to time, memory and output."),
    "bisect": ("PATH", "Find the commit of PEFT that made such a change."),
    "training": ("PATH", "Measure a training step against full fine-tuning."),
    "fit": ("PATH", "Predict peak memory, with no weights and no GPU."),
    "explain": ("PATH", "Say why an adapter is slow, and what helps."),
    "serving": ("PATH", "Measure the cost of many loaded adapters."),
    "calibrate": ("[PATH]", "Show how small a cost this machine can see."),
}
"""The commands that measure arms of their own, each with its arguments and its summary."""

COMMANDS = {
    "new": ("METHOD/NAME", "Write an experiment folder."),
    "check": ("[PATH...]", "List the problems of experiments, timing nothing."),
    "diff": ("[OLD [NEW]]", "Compare two sets of results."),
    "report": ("[PATH...]", "Write a leaderboard with charts."),
    **STUDIES,
}


DOORS = {
    "To measure a method": (
        "new",
        "check",
        "explain",
        "serving",
        "training",
        "fit",
        "calibrate",
        "report",
    ),
    "To ship your checkpoint": ("compare", "ship", "verify"),
    "To review a change to PEFT": ("versions", "bisect", "diff"),
}
"""The commands by the job that they are for, as the help and the manual list them."""


def command_named(name: str) -> Callable[..., None]:
    """Returns the function that runs a command. typer reads its options from the signature."""
    if study := study_named(name):
        return study.as_command()
    command: Callable[..., None] = pkgutil.resolve_name(f"{__name__}.{name}.command:command")
    return command


def study_named(name: str) -> "Study | None":
    """Returns the study behind a command, or None if the command is not a study."""
    if name not in STUDIES:
        return None
    study: Study = pkgutil.resolve_name(f"{__name__}.{name}.command:STUDY")
    return study


def view_of(result: "Result") -> "StudyView":
    """Returns how the command that made a result shows it."""
    from adapterbench.views.summary import StudyView

    study = study_named(result.run_info.command)
    return study.view if study else StudyView()
