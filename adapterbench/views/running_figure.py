"""The overhead so far, which the progress line shows while its interval narrows."""

import math
from collections.abc import Callable

from adapterbench.schema.events import TIMING, Event, Prompts, SamplesDiscarded, Timed
from adapterbench.stats.disturbance import is_too_disturbed
from adapterbench.stats.overhead import overall
from adapterbench.stats.samples import BASE, Generation, by_category, with_arms
from adapterbench.views.text import change_text

# The worker waits while the figure is worked out, so that is done no more often than this.
_EVERY_S = 2.0


class RunningFigure:
    def __init__(self, arm: str, clock: Callable[[], float]) -> None:
        self.text = ""
        """A sentence with the figure. It is empty until there is one with an interval."""
        self._arm = arm
        self._clock = clock
        self._categories = 0
        self._generations: list[Generation] = []
        self._shown_at = -math.inf

    def take(self, event: Event) -> bool:
        """Takes in any event of the run, and returns whether it gave a new figure."""
        if isinstance(event, Prompts):
            self._categories = len(event.by_category)
        elif isinstance(event, SamplesDiscarded) and event.purpose == TIMING:
            self._generations.clear()
            self.text = ""
        elif isinstance(event, Timed) and event.purpose == TIMING:
            self._generations += with_arms([event.generation], self._arm)
            return self._clock() - self._shown_at >= _EVERY_S and self._update()
        return False

    def _update(self) -> bool:
        if not self._generations or is_too_disturbed(self._generations, self._arm, BASE):
            return False
        overhead = overall(self._generations, self._arm).as_change()
        if overhead.interval is None:
            return False
        self.text = f"So far {change_text(overhead)}"
        timed = len(by_category(self._generations))
        if timed < self._categories:
            self.text += f", on {timed} of {self._categories} categories"
        self._shown_at = self._clock()
        return True
