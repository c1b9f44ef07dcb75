"""The overheads so far, which the progress line shows while their intervals narrow."""

import math
from collections.abc import Callable, Mapping

from adapterbench.schema.events import TIMING, Event, Prompts, SamplesDiscarded, Timed
from adapterbench.stats.disturbance import is_too_disturbed
from adapterbench.stats.overhead import overall
from adapterbench.stats.samples import BASE, Generation, by_category, with_arms
from adapterbench.views.text import change_text

# The worker waits while the figure is worked out, so that is done no more often than this.
_EVERY_S = 2.0


class RunningFigure:
    def __init__(self, names: Mapping[str, str], clock: Callable[[], float]) -> None:
        """Follows the arms in `names`, which holds what the screen calls each of them."""
        self.text = ""
        """The figures in words. It is empty until there is one with an interval."""
        self._names = names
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
            self._generations.append(event.generation)
            return self._clock() - self._shown_at >= _EVERY_S and self._update()
        return False

    def _update(self) -> bool:
        figures = {name: self._figure_of(arm) for arm, name in self._names.items()}
        if not any(figures.values()):
            return False
        if len(figures) == 1:
            [figure] = figures.values()
            self.text = f"So far {figure}"
        else:
            lines = [f"  {name}: {figure}" for name, figure in figures.items() if figure]
            self.text = "\n".join(["The overheads so far:", *lines])
        self._shown_at = self._clock()
        return True

    def _figure_of(self, arm: str) -> str | None:
        generations = with_arms(self._generations, arm, BASE)
        if not generations or is_too_disturbed(generations, arm, BASE):
            return None
        overhead = overall(generations, arm).as_change()
        if overhead.interval is None:
            return None
        timed = len(by_category(generations))
        if timed < self._categories:
            return f"{change_text(overhead)}, on {timed} of {self._categories} categories"
        return change_text(overhead)
