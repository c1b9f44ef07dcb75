"""What a run prints: one experiment's summary, or a line for each of a suite and then a table."""

import sys
from collections.abc import Sequence
from functools import partial

from adapterbench.experiment.jsonfile import label
from adapterbench.experiment.paths import TEMPORARY
from adapterbench.runner.saving import Outcome
from adapterbench.runner.selection import Selection
from adapterbench.schema.encode import encode
from adapterbench.studies import view_of
from adapterbench.views.suite import describe_suite, one_line
from adapterbench.views.summary import summary
from adapterbench.views.terminal import show
from adapterbench.views.text import console, say

remark = partial(say, stderr=True)


class OutcomeView:
    def __init__(self, selection: Selection, as_json: bool, verbose: bool) -> None:
        self._selection = selection
        self._as_json = as_json
        self._verbose = verbose
        self._outcomes: list[Outcome] = []
        for error in dict.fromkeys(selection.refused.values()):
            remark(f"Error: {error}")
        for note in selection.notes:
            remark(note)

    def add(self, outcome: Outcome) -> None:
        self._outcomes.append(outcome)
        if not self._selection.is_suite:
            self._show_alone(outcome)
        elif not outcome.cached:
            count = f"{len(self._outcomes)} of {len(self._selection.experiments)}"
            remark(f"{one_line(outcome)} [{count}]")
        if outcome.save_error:
            where = f" It is in {label(outcome.path)}." if outcome.path else ""
            remark(
                f"The result could not be written where it belongs ({outcome.save_error}).{where}"
            )
            if not outcome.path and not self._as_json:
                remark("No other folder took it either, so it follows on stdout.")
                sys.stdout.write(encode(outcome.result.to_dict()))

    def finish(self) -> None:
        selection = self._selection
        places = {experiment.name: place for place, experiment in enumerate(selection.experiments)}
        outcomes = sorted(
            self._outcomes, key=lambda o: places[o.result.run_info.experiment_name or ""]
        )
        _say_what_was_replaced(outcomes)
        if self._as_json:
            results = [
                {"path": str(o.path) if o.path else None, "cached": o.cached, **o.result.to_dict()}
                for o in outcomes
            ]
            sys.stdout.write(encode({"results": results, "refused": selection.refused}))
        elif not selection.experiments:
            console().print("No experiment folder differs from that ref.")
        elif selection.is_suite:
            planned = len(selection.experiments)
            show(console(), describe_suite(planned, outcomes, selection.refused))

    def _show_alone(self, outcome: Outcome) -> None:
        run = outcome.result.run_info
        to_stderr = self._as_json or run.status != "success"
        if outcome.bad_input:
            remark(f"Error: {run.error}")
        elif not self._as_json or run.status != "success":
            name = run.experiment_name or ""
            view = view_of(outcome.result)
            show(console(stderr=to_stderr), summary(name, outcome.result, view, self._verbose))
        if outcome.path:
            say(f"Saved:   {label(outcome.path)}", stderr=to_stderr)


def _say_what_was_replaced(outcomes: Sequence[Outcome]) -> None:
    """Says which stored results of other work were replaced, with one line for each reason.

    A changed default replaces every result for the same reason, which should be said only once.
    """
    files: dict[str, list[str]] = {}
    for outcome in outcomes:
        if outcome.replaced and outcome.path:
            files.setdefault(outcome.replaced, []).append(label(outcome.path))
    for reason, (first, *others) in files.items():
        which = f"{first} and {len(others)} more" if others else first
        kept = "Those are" if others else "That one is"
        remark(f"{which} held the result of other work ({reason}). {kept} kept in {TEMPORARY}/.")
