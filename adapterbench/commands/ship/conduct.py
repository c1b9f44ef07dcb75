"""Runs the workers of `ship`: one measures, one writes the form, and one loads it again.

A form that does not fit in memory beside the base gets a worker of its own.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

from adapterbench.analysis.figures import generation_info
from adapterbench.answers.grading import grading
from adapterbench.answers.scores import by_row
from adapterbench.commands.ship.analysis import shipping_of
from adapterbench.commands.ship.events import GGUF_FORMS, Draft, Reload, Saved, ShipOptions, Written
from adapterbench.commands.ship.view import card
from adapterbench.experiment.experiment import Experiment
from adapterbench.runner import run_worker, timeout_of
from adapterbench.runner.supervisor import supervise
from adapterbench.schema.events import (
    Event,
    Failure,
    Measurements,
    OutOfMemory,
    Progress,
    Report,
    Skipped,
)


def conduct(experiment: Experiment, report: Report, verbose: bool) -> Failure | None:
    """Runs the workers in turn. Returns a failure only if it is that of the one that measures."""
    measured = Measurements()

    def keep(event: Event) -> None:
        measured.add(event)
        report(event)

    # The choice of a form needs the marks, so the outputs are marked before they are kept here.
    relay = grading(experiment, keep)
    with tempfile.TemporaryDirectory(prefix="adapterbench-") as scratch:
        # A worker may be killed, and could then not remove its own files.
        options = replace(experiment.options_as(ShipOptions), scratch=Path(scratch))
        experiment = replace(experiment, options=options)
        if failure := run_worker(f"{__package__}.passes:ship", experiment, relay, verbose):
            return failure
        for name in [event.arm for event in measured.of_kind(OutOfMemory)]:
            _score_alone(experiment, name, relay, verbose)
        if options.target:
            try:
                report(Written(error=_write(experiment, options.target, measured, report, verbose)))
            except OSError as error:
                path = error.filename or options.target
                report(Written(error=f"{path}: {error.strerror}."))
    return None


def _score_alone(experiment: Experiment, name: str, report: Report, verbose: bool) -> None:
    """Tries a form that did not fit beside the base. A failure costs only this form."""
    order = replace(experiment, options=replace(experiment.options_as(ShipOptions), form=name))
    failure = run_worker(f"{__package__}.passes:score_alone", order, report, verbose)
    if failure and failure.out_of_memory:
        report(Skipped(name, "it does not fit in memory, even alone"))
    elif failure:
        report(Skipped(name, f"it does not fit beside the base, and alone: {failure.cause}"))


def _write(
    experiment: Experiment, target: Path, measured: Measurements, report: Report, verbose: bool
) -> str | None:
    """Writes the chosen form. Returns the reason if it cannot, and otherwise None.

    The folder gets its name only once its files have been checked.
    """
    info = generation_info(experiment, measured)
    found = shipping_of(experiment, measured, info, is_done=True)
    name = experiment.options_as(ShipOptions).form or found.choice
    form = next((each for each in found.forms if each.name == name), None)
    if not form:
        return "no form was chosen. Name one with --form."
    if form.skipped:
        return f"there is no {form.name}: {form.skipped.rstrip('.')}."
    events: list[Event] = []

    def relay(event: Event) -> None:
        events.append(event)
        if isinstance(event, Progress):
            report(Progress("writing"))

    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}-", dir=target.parent) as beside:
        draft = Path(beside, "draft")
        draft.mkdir()
        correct = by_row("exact_match", info, form.name)
        order = Draft(experiment=experiment, form=form.name, folder=draft, correct=correct)
        timeout = timeout_of(experiment)
        job = "gguf:write" if form.name in GGUF_FORMS else "saving:save"
        failure = supervise(f"{__package__}.{job}", order, relay, verbose, timeout)
        saved = next((event for event in events if isinstance(event, Saved)), None)
        if saved and not failure:
            report(Progress("reloading"))
            reload = Reload(
                folder=draft, saved=saved, trust_remote_code=experiment.trust_remote_code
            )
            failure = supervise(f"{__package__}.reloading:check", reload, relay, verbose, timeout)
        if failure:
            return failure.cause
        readme = card(experiment, measured, info, form, saved)
        (draft / "README.md").write_text(readme, encoding="utf-8")
        draft.replace(target)
    return None
