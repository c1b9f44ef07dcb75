"""Runs the workers of `ship`: one measures every form, and more follow where they are needed.

Those score in full what a first look could not settle, try a form that does not fit in memory
beside the base, and write and check the chosen form.
"""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from adapterbench.analysis.figures import generation_info
from adapterbench.answers.grading import grading
from adapterbench.commands.ship.advice import still_to_score
from adapterbench.commands.ship.analysis import shipping_of
from adapterbench.commands.ship.events import ShipOptions
from adapterbench.commands.ship.first_look import marking_the_look, takes_a_first_look
from adapterbench.commands.ship.writing import stamps_of, write
from adapterbench.experiment.experiment import Experiment
from adapterbench.files import scratch_folder
from adapterbench.runner import run_worker
from adapterbench.schema.events import (
    Event,
    Failure,
    Measurements,
    Note,
    OutOfMemory,
    Report,
    Skipped,
)
from adapterbench.views.text import some


def conduct(experiment: Experiment, report: Report, verbose: bool) -> Failure | None:
    """Runs the workers in turn. Returns a failure only if it is that of the one that measures."""
    measured = Measurements()

    def keep(event: Event) -> None:
        measured.add(event)
        report(event)

    # The choice of a form needs the marks, so the outputs are marked before they are kept here.
    relay = marking_the_look(experiment, grading(experiment, keep))
    stamps = stamps_of(experiment)
    # A worker may be killed, and could then not remove its own files.
    with scratch_folder(Path(tempfile.gettempdir()), "adapterbench-ship-") as scratch:
        experiment = _with_options(experiment, scratch=scratch)
        if failure := run_worker(f"{__package__}.passes:ship", experiment, relay, verbose):
            return failure
        for name in [event.arm for event in measured.of_kind(OutOfMemory)]:
            _score_alone(experiment, name, relay, verbose)
        _score_those_that_matter(experiment, measured, relay, verbose)
        if experiment.options_as(ShipOptions).target:
            report(write(experiment, measured, stamps, report, verbose))
    return None


def _with_options(experiment: Experiment, **changes: Any) -> Experiment:
    return replace(experiment, options=replace(experiment.options_as(ShipOptions), **changes))


def _score_those_that_matter(
    experiment: Experiment, measured: Measurements, report: Report, verbose: bool
) -> None:
    """Scores in full each form that would be advised, until the advice rests on full scores."""
    tried: set[str] = set()
    while takes_a_first_look(experiment):
        info = generation_info(experiment, measured)
        found = shipping_of(experiment, measured, info, is_done=False)
        wanted = still_to_score(found, info, tried)
        if not wanted:
            return
        tried |= wanted
        order = _with_options(experiment, in_full=wanted)
        if failure := run_worker(f"{__package__}.passes:score_in_full", order, report, verbose):
            report(Note(f"{some(sorted(wanted))} could not be scored in full: {failure.cause}"))


def _score_alone(experiment: Experiment, name: str, report: Report, verbose: bool) -> None:
    """Tries a form that did not fit beside the base. A failure costs only this form."""
    order = _with_options(experiment, alone=name)
    failure = run_worker(f"{__package__}.passes:score_alone", order, report, verbose)
    if failure and failure.out_of_memory:
        report(Skipped(name, "it does not fit in memory, even alone"))
    elif failure:
        report(Skipped(name, f"it does not fit beside the base, and alone: {failure.cause}"))
