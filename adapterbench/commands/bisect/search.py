"""The search: check the ends, let git choose the commits, and confirm the answer.

A journal keeps each comparison, so that a search that was stopped can go on.
"""

import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from adapterbench.commands.bisect.criteria import (
    HALF,
    QUARTER,
    CommitLabel,
    Criterion,
    aspects_that_differ,
    order_for_the_ends,
)
from adapterbench.commands.bisect.history import History
from adapterbench.commands.bisect.view import step_in_a_line
from adapterbench.commands.versions.analysis import change_of
from adapterbench.commands.versions.events import Order
from adapterbench.commands.versions.pairing import VersionRun
from adapterbench.commands.versions.sources import Source, at_commit
from adapterbench.errors import InputError
from adapterbench.experiment.experiment import Experiment
from adapterbench.files import cache_folder, digest, write_atomically
from adapterbench.schema.events import Failure, Finished, Report
from adapterbench.schema.versions import (
    Bisection,
    BisectStep,
    Commit,
    ExperimentChange,
    VersionChange,
)
from adapterbench.storage.fingerprint import INCIDENTAL, code_of, identity_of
from adapterbench.storage.provenance import describe_packages, describe_system
from adapterbench.views.text import counted

Role = Literal["ends", "search", "confirmation"]
# A step may take this many times the usual budget. Only an unsure one does, since sampling stops
# once a step is clear.
_BUDGET_FACTOR = 3

_ENTRIES = TypeAdapter(dict[str, ExperimentChange])


class Journal:
    """The comparisons that a search has made, in a file in the cache until the search ends."""

    def __init__(self, key: str) -> None:
        self._file = cache_folder() / "bisect" / f"{key}.json"
        self.entries: dict[str, ExperimentChange] = {}
        # A missing or damaged journal is ignored, since that only means measuring again.
        with suppress(OSError, ValueError):
            self.entries = _ENTRIES.validate_json(self._file.read_bytes())

    def add(self, key: str, change: ExperimentChange) -> None:
        self.entries[key] = change
        write_atomically(self._file, _ENTRIES.dump_json(self.entries).decode())

    def discard(self) -> None:
        self._file.unlink(missing_ok=True)


class _EndsNotComparable(Exception):
    """Stops the search, because the two ends could not be compared."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


@dataclass
class Search:
    experiment: Experiment
    folder: Path
    """The user's clone of PEFT."""
    ends: tuple[Source, Source]
    found: Bisection
    """The result, which is filled in as the search goes."""

    def conduct(self, report: Report, verbose: bool) -> Failure | None:
        self._report = report
        self._verbose = verbose
        self._journal = Journal(self._key())
        try:
            self._history = History(self.folder, self.found.good, self.found.bad)
            self.found.range = self._whole_range = self._history.suspects()
            self.found.reason = self._search()
        except InputError as error:
            return Failure(str(error), bad_input=True)
        except _EndsNotComparable as stop:
            return stop.failure
        self._journal.discard()
        return None

    def _search(self) -> str | None:
        """Looks for the first bad commit. Returns why there is no answer, or None if it has one."""
        found = self.found
        history = self._history
        good, bad = self.ends
        ends = self._compare(good, bad, "ends", order_for_the_ends(found.by))
        aspects = aspects_that_differ(ends)
        if not found.by and aspects:
            found.by = aspects[0]
        found.also_differs = [aspect for aspect in aspects if aspect != found.by]
        differ = found.by in aspects
        self._note(found.bad, found.good, "ends", "bad" if differ else "good", ends)
        if not (found.by and differ):
            return _why_alike(ends, found.by)

        criterion = Criterion(found.by, ends, HALF)
        while commit := history.next():
            change, outcome = self._judge(good, commit, "search", criterion)
            self._note(commit, found.good, "search", outcome, change)
            history.mark(commit, outcome)
            found.range = history.suspects()
        if len(found.range) != 1:
            skipped = {step.commit for step in found.steps if step.outcome == "skip"}
            if skipped & {suspect.commit for suspect in found.range}:
                return "the commits that would decide it could not be judged."
            return f"git cannot go on: {history.stopped}"
        return self._confirm(found.range[0], Criterion(found.by, ends, QUARTER))

    def _confirm(self, suspect: Commit, criterion: Criterion) -> str | None:
        """Compares the suspect with its parent, and records it as the answer if it is bad.

        Returns why it is not the answer, or None if it is.
        """
        if not (parent := self._history.parent(suspect.commit)):
            return f"{suspect.commit[:9]} has no parent to confirm it against."
        try:
            before = at_commit(self.folder, parent, f"Commit {parent[:9]}")
        except InputError as error:
            return f"the parent of {suspect.commit[:9]} {error}"
        change, outcome = self._judge(before, suspect.commit, "confirmation", criterion)
        self._note(suspect.commit, parent, "confirmation", outcome, change)
        if outcome != "bad":
            # One of the earlier steps may have been wrong.
            self.found.range = self._whole_range
            return (
                f"the search ended at {suspect.commit[:9]}, but against its parent that is not "
                "clearly changed. The change may be spread over many commits."
            )
        self.found.commit, self.found.subject = suspect.commit, suspect.subject
        for key in VersionChange.model_fields:
            setattr(self.found, key, change[key])
        return None

    def _judge(
        self, old: Source, commit: str, role: Role, criterion: Criterion
    ) -> tuple[ExperimentChange, CommitLabel]:
        """Compares a commit with `old`, and marks it.

        It is not measured if its package equals that of `old` or, in the search, the bad end's.
        """
        try:
            new = at_commit(self.folder, commit, f"Commit {commit[:9]}")
        except InputError as error:
            return ExperimentChange(name=self.experiment.name, skipped=f"it {error}"), "skip"
        if new.about.content == old.about.content:
            same = ExperimentChange(name=self.experiment.name, change_pct=0, verdict="same")
            return same, "good"
        if role == "search" and new.about.content == self.ends[1].about.content:
            return criterion.ends, "bad"
        change = self._compare(old, new, role, criterion.order)
        return change, criterion.marking(change)

    def _compare(self, old: Source, new: Source, role: Role, order: Order) -> ExperimentChange:
        """Measures the change from `old` to `new`, unless the journal already holds it.

        The journal's key is the package's content, so commits that leave the package as it was
        share one measurement.
        """
        key = f"{role} {old.about.content} {new.about.content}"
        if key not in self._journal.entries:
            runs = _BUDGET_FACTOR * self.experiment.settings.num_inference_runs
            run = VersionRun(self.experiment.changed(num_inference_runs=runs), (old, new))
            title = f"{new.about.name} [about {counted(self._steps_left(role), 'step')} to go]"
            run.sample(order, _BUDGET_FACTOR, title, self._report, self._verbose)
            change = change_of(run)
            if role == "ends" and (run.failure or change.skipped):
                raise _EndsNotComparable(
                    run.failure or Failure(str(change.skipped), bad_input=True)
                )
            self._journal.add(key, change)
        return self._journal.entries[key]

    def _steps_left(self, role: Role) -> int:
        """Estimates how many comparisons remain, including the one that is about to start."""
        halvings = math.ceil(math.log2(len(self.found.range) or 1))
        steps = halvings + 1  # The confirmation comes last.
        if role == "ends":
            steps += 1
        return steps

    def _note(
        self, commit: str, against: str, role: Role, outcome: CommitLabel, change: ExperimentChange
    ) -> None:
        """Adds a step to the result, and reports it."""
        about = dict(self._history.describe(commit))
        step = BisectStep(**dict(change), **about, against=against, role=role, outcome=outcome)
        self.found.steps.append(step)
        self._report(Finished(step_in_a_line(step, self.found.by)))

    def _key(self) -> str:
        """Returns a digest of everything that a comparison in the journal depends on."""
        settings = self.experiment.settings.to_dict()
        work = {key: value for key, value in settings.items() if key not in INCIDENTAL}
        code = [code_of(describe_packages()), describe_system()]
        search = [self.found.good, self.found.bad, self.found.by]
        return digest([search, work, identity_of(self.experiment), code])


def _why_alike(ends: ExperimentChange, by: str | None) -> str:
    """Returns why the two ends give the search no difference to follow."""
    if ends.new_failure:
        return f"the bad end fails: {ends.new_failure} Use --by output to find where that began."
    advice = " Raise time_budget_s." if ends.verdict == "unsure" else ""
    return f"the ends do not clearly differ in {by or 'time, output or memory'}.{advice}"
