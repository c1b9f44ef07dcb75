"""Progress on standard error. It is drawn only on an event, when no step is being timed."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.events import Event, Finished, Forecast, Note, Progress
from adapterbench.views.running_figure import RunningFigure
from adapterbench.views.text import console, printable

_STAGES = {
    "waiting": "waiting for another run of adapterbench to finish",
    "start": "starting",
    "import_peft": "importing both copies of PEFT",
    "operations": "timing inject, load and merge",
    "load_model": "loading or downloading the model",
    "build_arms": "building the models",
    "compile": "compiling, which can take minutes for each model",
    "memory": "measuring memory",
    "warm_up": "warming up",
    "timing": "timing",
    "making_up": "timing for longer, because the machine was busy",
    "counting": "counting each model's operators",
    "convert": "converting to GGUF, unless that is cached",
    "start_server": "starting the server",
    "asking": "asking the model under check",
    "verifying": "comparing it with the adapter in PEFT",
    "load": "timing under load",
    "traffic": "sending requests at a rate",
    "enabling": "timing against a server with LoRA off",
    "energy": "reading the energy",
    "quality": "comparing the outputs",
    "answering": "generating answers",
    "scoring": "running your scorer",
    "forgetting": "scoring general text",
}
_PLAIN_EVERY_S = 15
# More overheads than this would fill the screen, and the worker waits while they are worked out.
_MOST_FOLLOWED = 8


class ProgressView:
    """Shows progress as one line that is redrawn on a terminal, and as plain lines elsewhere."""

    def __init__(
        self,
        screen: Console,
        name: str,
        plain: bool,
        stages: Mapping[str, str] | None = None,
        clock: Callable[[], float] = time.monotonic,
        budget: float | None = None,
        followed: Mapping[str, str] | None = None,
    ) -> None:
        """Takes the timing's `budget` in seconds, to estimate the time left.

        Until the timing begins, most of the time left is that budget, or the first round if that is
        longer. The overhead of each arm in `followed` is shown as soon as it has an interval.
        """
        self._running = RunningFigure(followed, clock) if followed else None
        self._budget = budget or 0.0
        # This is how long the timing will take. It is set from its forecast until it begins.
        self._timing_s: float | None = None
        self._screen = screen
        self._name = printable(name)
        self._clock = clock
        self._stages = {**_STAGES, **(stages or {})}
        self._stage = ""
        self._stage_began = 0.0
        self._printed_at = 0.0
        self._has_a_new_figure = False
        self._has_printed_a_figure = False
        self._live = None
        if screen.is_terminal and not screen.is_dumb_terminal and not plain:
            self._live = Live(console=screen, auto_refresh=False, transient=True)

    @classmethod
    def of(
        cls, experiment: Experiment, plain: bool, stages: Mapping[str, str] | None = None
    ) -> "ProgressView":
        # A group's time depends on how slow its members are.
        budget = None if experiment.members else experiment.settings.time_budget_s
        if budget:
            budget *= experiment.budget_factor(len(experiment.arms))
        followed = _arms_to_follow(experiment)
        screen = console(stderr=True)
        return cls(screen, experiment.name, plain, stages, budget=budget, followed=followed)

    def __enter__(self) -> "ProgressView":
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            with suppress(OSError):
                self._live.stop()

    def __call__(self, event: Event) -> None:
        # A closed terminal or pipe is no reason to lose a run. Rich exits on a broken pipe.
        with suppress(OSError, SystemExit):
            if self._running and self._running.take(event):
                self._has_a_new_figure = True
            if isinstance(event, Progress):
                self._draw(event)
            elif isinstance(event, Forecast):
                self._timing_s = max(self._budget, event.round_s)
                # The next plain line holds the new estimate, so it is printed at once.
                self._printed_at = -math.inf
            elif isinstance(event, Finished):
                self._screen.print(printable(event.text), soft_wrap=True)
            elif isinstance(event, Note) and self._stage in ("", "waiting"):
                # Warnings that come from the files alone are shown before the long run begins.
                line = printable(f"{event.member or self._name}: Warning: {event.text}")
                self._screen.print(line, style="yellow", soft_wrap=True)

    def _draw(self, event: Progress) -> None:
        now = self._clock()
        left = event.seconds_left
        is_new_stage = event.stage != self._stage
        if is_new_stage:
            self._stage = event.stage
            self._stage_began = now
        if self._timing_s and event.stage == "timing":
            left = max(left or 0, self._timing_s)
            self._timing_s = None
        elif self._timing_s:
            left = self._timing_s + (left or 0)
        name = printable(event.about or self._name)
        line = f"{name}: {self._stages.get(event.stage, event.stage)}"
        if event.detail:
            line += f" ({printable(event.detail)})"
        if event.done:
            line += f", {event.done[0]:,} of {event.done[1]:,}"
        if left is not None:
            duration = f"{left:.0f} s" if left < 120 else f"{left / 60:.0f} min"
            line += f", about {duration} left"
        figure = printable(self._running.text) if self._running else ""
        # Lists of figures would flood a log, so all but the first wait for a line that is due.
        may_wait = "\n" in figure and self._has_printed_a_figure
        is_news = self._has_a_new_figure and not may_wait
        if self._live:
            row = Table.grid(padding=(0, 1))
            spent = now - self._stage_began
            bar = "" if left is None else ProgressBar(spent + left + 1e-9, spent, width=20)
            row.add_row(line, bar)
            self._live.update(Group(row, Text(figure)) if figure else row, refresh=True)
        elif is_new_stage or is_news or now - self._printed_at >= _PLAIN_EVERY_S:
            if self._has_a_new_figure:
                line += f". {figure}"
                self._has_printed_a_figure = True
            self._has_a_new_figure = False
            self._printed_at = now
            self._screen.print(line, soft_wrap=True)


def _arms_to_follow(experiment: Experiment) -> dict[str, str]:
    """Returns the arms whose overheads are shown while they are timed, each with its name."""
    if experiment.command not in ("run", "compare"):
        return {}
    adapters = [arm for arm in experiment.arms if arm.adapter and not arm.form_of]
    if len(adapters) > _MOST_FOLLOWED:
        return {}
    return {arm.name: arm.member or arm.name for arm in adapters}
