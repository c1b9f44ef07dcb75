"""Runs that are made once, and whose events are then replayed to every test that asks for them.

A worker tells its parent everything by events. So a test of what the parent makes of a run, such
as an analysis, a view, a gate or the routing, needs no run of its own. A test that patches the
worker's code does need one.
"""

import hashlib
import json
import pickle
import pkgutil

from filelock import FileLock

from adapterbench.storage.fingerprint import identity_of, without_local_paths


class Recordings:
    """Keeps them in a folder, which the processes of one test run share."""

    def __init__(self, folder):
        self._folder = folder

    def events(self, job, experiment):
        return pickle.loads(self.file(job, experiment).read_bytes())

    def file(self, job, experiment):
        file = self._folder / f"{_work_of(job, experiment)}.events"
        with FileLock(f"{file}.lock"):
            if not file.exists():
                events = []
                pkgutil.resolve_name(job)(experiment, events.append)
                file.write_bytes(pickle.dumps(events))
        return file


def _work_of(job, experiment):
    """Returns a name that is equal for experiments of equal work, in whichever test's folder."""
    arms = [
        [arm.name, arm.skipped, arm.adapter and [arm.adapter.config, str(arm.adapter.weights)]]
        for arm in experiment.arms
    ]
    work = [job, experiment.settings.to_dict(), identity_of(experiment), arms]
    text = json.dumps(without_local_paths(work, experiment.root), default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:20]
