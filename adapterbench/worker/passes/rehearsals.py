"""Untimed runs of a request, just before it is timed, where its first run would be unusual."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from adapterbench.stats.samples import Steps
from adapterbench.worker.timing.in_process import InProcess, Job
from adapterbench.worker.timing.turns import Request, StepCallbacks

BRIEF_S = 0.15


@dataclass
class Rehearsals:
    seconds: float = 0.0
    """The time that rehearsals have taken so far, which does not count against the budget."""
    last_run: dict[str, dict[str, Steps]] = field(default_factory=dict)
    """The first arm's times by phase, in the latest generation of each category."""
    _seen: set[tuple[str, str, int]] = field(default_factory=set)
    """Each arm, category and prompt that has run in the lockstep."""

    def run_where_needed(self, jobs: Mapping[str, Job], request: Request, timer: InProcess) -> None:
        """Runs each arm's job once, untimed, if it needs a rehearsal."""
        for arm, job in jobs.items():
            key = arm, request.category, request.index
            # An accelerator plans its kernels for each new shape. The first arm would pay for all.
            is_new_to_the_card = timer.device.kind != "cpu" and key not in self._seen
            self._seen.add(key)
            if is_new_to_the_card or self._is_brief(request.category):
                started = timer.clock()
                job(StepCallbacks())
                timer.device.synchronize()
                self.seconds += timer.clock() - started

    def _is_brief(self, category: str) -> bool:
        """Says whether a generation is so short that cold caches would show in its time.

        Copying the arms leaves the caches cold, which costs about a millisecond.
        """
        phases = self.last_run.get(category)
        if not phases:
            return False
        return sum(sum(step) for steps in phases.values() for step in steps) < BRIEF_S
