"""Runs a suite under two copies of PEFT, and spends its time where the answer is still open."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

from adapterbench.commands.versions.affected import Differences
from adapterbench.commands.versions.analysis import change_of
from adapterbench.commands.versions.events import NEW, OLD, FilesUsed, Order, Unimportable
from adapterbench.commands.versions.pairing import VersionRun, import_error
from adapterbench.commands.versions.sources import Source
from adapterbench.commands.versions.view import in_a_line
from adapterbench.runner.supervisor import supervise
from adapterbench.schema.events import Event, Failure, Finished, Progress, Report
from adapterbench.schema.versions import ExperimentChange, Versions
from adapterbench.stats.change import SAME_WITHIN_PCT
from adapterbench.stats.overhead import overall
from adapterbench.stats.ruling import Ruling
from adapterbench.stats.stopping import TimingQuestion

_TRACE = "adapterbench.commands.versions.tracing:trace"
# In a suite, each experiment first gets this share of its time budget.
_FIRST_SHARE = 0.5


@dataclass
class VersionSuite:
    """The experiments of one `versions` command, with what has been measured of each."""

    sources: Sequence[Source]
    runs: list[VersionRun]
    set_aside: list[ExperimentChange]
    """The experiments whose files alone show that they cannot be compared."""
    threshold: float
    """The rise in time, in percent, that is a regression."""
    only_affected: bool
    unaffected: list[str] = field(default_factory=list)

    def conduct(self, report: Report, verbose: bool) -> Failure | None:
        """Samples each experiment once, and then gives the time left to those still unsure."""
        for change in self.set_aside:
            report(Finished(f"{change.name}: {in_a_line(change)}"))
        if self.only_affected and self.runs:
            failure = self._keep_affected(report, verbose)
            if failure:
                return failure
        zone = max(self.threshold, SAME_WITHIN_PCT)
        question = TimingQuestion(boundaries=(-zone, zone), comparisons=len(self.runs))
        everything = Order(question, outputs=True, memory=True, operations=True)
        share = _FIRST_SHARE if len(self.runs) > 1 else 1.0
        for number, run in enumerate(self.runs, 1):
            title = f"{run.experiment.name} [{number} of {len(self.runs)}]"
            run.sample(everything, share, title, report, verbose)
            if unimportable := run.measured.last(Unimportable):
                return Failure(import_error(unimportable, self.sources), bad_input=True)
            if len(self.runs) + len(self.set_aside) == 1:
                return run.failure
            change = change_of(run, len(self.runs), self.threshold)
            report(Finished(f"{title}: {in_a_line(change)}"))
        self._spend_the_rest(question, report, verbose)
        return None

    def section(self) -> Versions:
        """Returns the result's section, from the runs that have finished so far."""
        done = [run for run in self.runs if run.finished]
        comparisons = sum(1 for run in done if run.measured.generations)
        changes = [change_of(run, comparisons, self.threshold) for run in done]
        not_run = [run.experiment.name for run in self.runs if not run.finished]
        ruling = _ruling_on([*changes, *self.set_aside], not_run)
        if not (comparisons or self.unaffected):
            ruling &= Ruling.could_not_tell("nothing was compared")
        return Versions(
            passed=ruling.as_json,
            could_not_tell=list(ruling.doubts),
            old=self.sources[0].about,
            new=self.sources[1].about,
            threshold=self.threshold,
            regressions=sum(change.regression for change in changes),
            comparisons=comparisons,
            experiments=[*changes, *self.set_aside],
            unaffected=self.unaffected,
            not_run=not_run,
        )

    def _spend_the_rest(self, question: TimingQuestion, report: Report, verbose: bool) -> None:
        """Gives the unused time to the experiments whose answer is still open.

        A new worker costs seconds, so a few experiments get much rather than all a little.
        """
        timed = [run for run in self.runs if run.measured.generations and not run.failure]
        changes = [(overall(run.measured.generations, NEW, OLD), run) for run in timed]
        # The likeliest regressions go first.
        changes.sort(key=lambda pair: -pair[0].value)
        unsure = [
            run
            for change, run in changes
            if run.measured.stopped_by == "time_budget_s" and not question.is_answered(change)
        ]
        left = sum((run.experiment.settings.time_budget_s or 0) - run.timed_s for run in timed)
        for place, run in enumerate(unsure):
            budget = run.experiment.settings.time_budget_s or 0
            spent = run.timed_s
            even_share = left / (len(unsure) - place)
            seconds = min(left, max(budget, even_share))
            if seconds >= _FIRST_SHARE * budget:
                title = f"{run.experiment.name} [still unsure]"
                run.sample(Order(question), seconds / budget, title, report, verbose)
                left -= run.timed_s - spent
                change = change_of(run, len(timed), self.threshold)
                report(Finished(f"{title}: {in_a_line(change)}"))

    def _keep_affected(self, report: Report, verbose: bool) -> Failure | None:
        """Moves the experiments that no difference can reach from `runs` to `unaffected`.

        Returns a failure if a copy of PEFT does not import.
        """
        old, new = self.sources
        differences = Differences.between(old.package, new.package)
        if differences.affect_all:
            return None
        used: list[frozenset[str] | None] = []
        errors: list[str] = []

        def receive(event: Event) -> None:
            if isinstance(event, FilesUsed):
                used.append(event.files)
            elif isinstance(event, Unimportable):
                errors.append(import_error(event, self.sources))
            if len(used) < len(self.runs):
                name = self.runs[len(used)].experiment.name
                report(Progress("tracing", about=name, done=(len(used) + 1, len(self.runs))))

        if differences.files:
            experiments = [run.for_the_worker for run in self.runs]
            timeouts = [experiment.settings.timeout_s or math.inf for experiment in experiments]
            supervise(_TRACE, experiments, receive, verbose, sum(timeouts))
        else:
            used = [frozenset()] * len(self.runs)
        # If that worker died, the experiments that it did not reach count as affected.
        runs = self.runs
        self.runs = []
        for run, files in zip_longest(runs, used):
            if differences.affect(files):
                self.runs.append(run)
            else:
                self.unaffected.append(run.experiment.name)
        return Failure(errors[0], bad_input=True) if errors else None


def _ruling_on(changes: Sequence[ExperimentChange], not_run: Sequence[str]) -> Ruling:
    failures = [change.name for change in changes if change.regression]
    doubts = [f"{name}: it was not run" for name in not_run]
    for change in changes:
        reasons = ["it failed"] if change.error else change.could_not_tell
        doubts += (f"{change.name}: {reason}" for reason in reasons)
    return Ruling(tuple(failures), tuple(doubts))
