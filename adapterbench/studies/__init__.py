"""A study is a command that runs arms of its own in lockstep. Each is one folder, named here."""

import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from adapterbench.schema.result import Result
    from adapterbench.studies.interface import Study
    from adapterbench.views.studies import StudyView

STUDIES = {
    "compare": ("PATH PATH...", "Time several adapters together, and say which to choose."),
    "ship": ("PATH", "Measure each form to deploy an adapter in, and write the best."),
    "versions": ("PATH...", "Say what a change to PEFT did to time, memory and output."),
    "bisect": ("PATH", "Find the commit of PEFT that made such a change."),
    "training": ("PATH", "Measure a training step against full fine-tuning."),
    "fit": ("PATH", "Predict peak memory, with no weights and no GPU."),
    "explain": ("PATH", "Say why an adapter is slow, and measure the remedies."),
    "serving": ("PATH", "Measure the cost of keeping many adapters loaded."),
    "calibrate": ("[PATH]", "Show how small an overhead this machine can resolve."),
}


def study_named(command: str) -> "Study | None":
    """Returns the study behind a command, or None if the command is not a study.

    The study is imported on use, so that `--help` need not wait for numpy and pydantic.
    """
    if command not in STUDIES:
        return None
    study: Study = pkgutil.resolve_name(f"{__name__}.{command}.study:STUDY")
    return study


def view_of(result: "Result") -> "StudyView":
    from adapterbench.views.studies import StudyView

    study = study_named(result.run_info.command)
    return study.view if study else StudyView()
