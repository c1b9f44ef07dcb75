"""Runs a study of an experiment's adapter: `explain` or `serving`."""

from contextlib import suppress

from adapterbench.errors import InputError
from adapterbench.experiment import Experiment
from adapterbench.experiment.jsonfile import label
from adapterbench.runner import Outcome, run_experiment
from adapterbench.schema.messages import Report
from adapterbench.storage.reading import load
from adapterbench.storage.routing import TRACKED, file_stem


def run_study(study: Experiment, progress: Report, verbose: bool) -> Outcome:
    command = study.command
    if study.adapter is None:
        raise InputError(f"{study.name}: has no adapter, which {command} needs. Add one.")
    file, other = study.root / TRACKED / f"{file_stem(study.name, command)}.json", None
    with suppress(InputError):
        other = load(file).run_info
    if other and other.command != command:
        raise InputError(
            f"{label(file)}: is the result of another experiment, which {command} would replace. "
            f"Rename the folder that ends in .{command}, and its result."
        )
    return run_experiment(
        study, progress, verbose, f"adapterbench.studies.{command}.passes:{command}"
    )
