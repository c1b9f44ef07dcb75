"""Runs the workers of `ship`: one measures, one writes the form, and one loads it again."""

import tempfile
from dataclasses import replace
from pathlib import Path

from adapterbench.analysis.figures import generation_info
from adapterbench.experiment import Experiment
from adapterbench.runner import run_worker
from adapterbench.runner.supervisor import supervise
from adapterbench.schema.messages import Event, Failure, Measurements, Progress, Report
from adapterbench.studies.ship.analysis import shipping_of
from adapterbench.studies.ship.card import card
from adapterbench.studies.ship.events import GGUF_FORMS, Reload, Saved, Written


def conduct(experiment: Experiment, report: Report, verbose: bool) -> Failure | None:
    measured = Measurements()

    def relay(event: Event) -> None:
        measured.add(event)
        report(event)

    with tempfile.TemporaryDirectory(prefix="adapterbench-") as scratch:
        # A worker may be killed, and could then not remove its own files.
        experiment = replace(experiment, options={**experiment.options, "scratch": Path(scratch)})
        if failure := run_worker(f"{__package__}.passes:ship", experiment, relay, verbose):
            return failure
        if experiment.options.get("write"):
            try:
                report(Written(_write(experiment, measured, report, verbose)))
            except OSError as error:
                report(
                    Written(f"{error.filename or experiment.options['write']}: {error.strerror}.")
                )
    return None


def _write(
    experiment: Experiment, measured: Measurements, report: Report, verbose: bool
) -> str | None:
    """Returns why not. The folder gets its name only once its files have been checked."""
    info, target = generation_info(experiment, measured), experiment.options["write"]
    found = shipping_of(experiment, measured, info, is_done=True)
    name = experiment.options["form"] or found.choice
    if not (form := next((each for each in found.forms if each.name == name), None)):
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
        (draft := Path(beside, "draft")).mkdir()
        correct = info.matches and info.matches.correct.get(form.name)
        options = {**experiment.options, "form": form.name, "draft": draft, "correct": correct}
        job = "gguf:write" if form.name in GGUF_FORMS else "saving:save"
        order = replace(experiment, options=options)
        failure = run_worker(f"{__package__}.{job}", order, relay, verbose)
        saved = next((event for event in events if isinstance(event, Saved)), None)
        if saved and not failure:
            report(Progress("reloading"))
            reload = Reload(draft, saved, order.trust_remote_code)
            timeout = order.settings.timeout_s
            failure = supervise(f"{__package__}.reloading:check", reload, relay, verbose, timeout)
        if failure:
            return failure.cause
        text = card(experiment, measured, info, form, saved)
        (draft / "README.md").write_text(text, encoding="utf-8")
        draft.replace(target)
    return None
