"""Keeps a run's events, and builds each member's result from them.

While the run lasts, each result so far is mirrored in a `.running.json` file, which is what remains
if the run is killed.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.paths import TEMPORARY, result_folder
from adapterbench.files import write_atomically
from adapterbench.jsonfile import encode
from adapterbench.runner.assemble import assemble
from adapterbench.runner.groups import joined, seen_by
from adapterbench.schema.events import Event, Failure, Finished, Measurements
from adapterbench.schema.result import BenchmarkStatus, Result
from adapterbench.storage.privacy import for_saving
from adapterbench.storage.provenance import Provenance
from adapterbench.storage.routing import file_stem, keep_earlier

Analyse = Callable[[Experiment, Measurements, Result], None]
"""A function that fills in a study's section of the result from the measurements so far."""
# The worker waits while the files are written, so that may take this share of the time at most.
_WRITING_SHARE = 0.01


class Record:
    """A run's events so far, from which each member's result can be built at any time."""

    def __init__(
        self, members: Sequence[Experiment], analyse: Analyse | None, in_parts: bool
    ) -> None:
        """Starts an empty record.

        `in_parts` is for a study that runs several workers. Its result changes only when it
        reports `Finished`, so its running file is written only then.
        """
        self.whole = joined(members)
        self.measured = Measurements()
        self._members = members
        self._analyse = analyse
        self._in_parts = in_parts
        self._provenances = {member.name: Provenance.of(member) for member in members}
        self._started = time.monotonic()
        self._is_mirrored = False
        self._written_stage: str | None = None
        self._next_write = 0.0

    def begin_mirroring(self) -> None:
        """Starts to keep each member's result so far in its running file.

        Call this only with the device locked. Until then, a running file of the same name may
        belong to another run.
        """
        self._is_mirrored = True
        self._started = time.monotonic()
        for member in self._members:
            with suppress(OSError):
                # A running file that is still there is the only record of a killed run.
                keep_earlier(_running_file(member))

    def end_mirroring(self, member: Experiment) -> None:
        if self._is_mirrored:
            with suppress(OSError):
                _running_file(member).unlink()

    def add(self, event: Event) -> None:
        """Keeps an event, and rewrites the running files if that is due."""
        self.measured.add(event)
        now = time.monotonic()
        if self._in_parts:
            due = isinstance(event, Finished)
        else:
            due = self.measured.stage != self._written_stage or now >= self._next_write
        if self._is_mirrored and due:
            for member in self._members:
                with suppress(OSError):
                    result = self.result(member, failure=None, status=BenchmarkStatus.RUNNING)
                    write_atomically(_running_file(member), encode(for_saving(result).to_dict()))
            self._written_stage = self.measured.stage
            writing_s = time.monotonic() - now
            self._next_write = now + writing_s / _WRITING_SHARE

    def view(self, member: Experiment) -> Measurements:
        """Returns the events that concern a member, as if it had run alone."""
        return seen_by(member.name, self.whole, self.measured)

    def result(
        self, member: Experiment, failure: Failure | None, status: BenchmarkStatus | None = None
    ) -> Result:
        measured = self.view(member)
        duration = time.monotonic() - self._started
        provenance = self._provenances[member.name]
        result = assemble(member, provenance, measured, failure, duration, status)
        if self._analyse:
            self._analyse(member, measured, result)
        return result


def _running_file(member: Experiment) -> Path:
    stem = file_stem(member.name, member.command)
    return result_folder(member.root, TEMPORARY) / f"{stem}.running.json"
