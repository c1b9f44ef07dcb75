"""The interface between the loop and an engine: a `Request`, and an arm's run of it, `Turns`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, Protocol

from adapterbench.schema.events import Load
from adapterbench.schema.generation import Prompt
from adapterbench.stats.samples import Steps, Waits


class StopRun(BaseException):
    """Raised from a callback to end a run early. No library takes it for an error of its own."""


class StepCallbacks:
    """Callbacks that a running model calls, and may be paused in. By default they do nothing."""

    def end_step(self, phase: str) -> None:
        """Signals that one unit of output is done, such as a token."""

    def end_slice(self) -> None:
        """Signals that part of a step is done. All arms must cut a step into equally many."""


@dataclass
class AfterEachStep(StepCallbacks):
    """Calls `act` at the end of each step."""

    act: Callable[[str], object]
    """Takes the phase, and ends the run by returning True."""

    def end_step(self, phase: str) -> None:
        if self.act(phase) is True:
            raise StopRun


@dataclass(frozen=True)
class Request:
    """One input, ready to run."""

    category: str
    index: int
    size: int
    payload: Any
    prompt: Prompt = field(default_factory=Prompt)
    load: Load = field(default_factory=lambda: Load(delivers=1, volumes={}, params={}))
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """Extra keyword arguments for the model, in a task that has `by_sample`."""


Requests = dict[str, list[Request]]
"""The requests of each category."""


class Turns(Protocol):
    """One arm's run of one request, which advances when it is told to and times itself."""

    steps: dict[str, Steps]
    """The times of the steps so far, by phase."""
    waits: dict[str, Waits]
    """The waits of the disturbed slices, by phase. It is empty where there is no evidence."""
    last_step: list[float]
    output: Any
    done: bool

    def advance(self, slices: float) -> None:
        """Runs this many slices, or to the end. A step that is not split is one slice."""

    def close(self) -> None:
        """Gives up a run that is not done."""


class OneTurn:
    """The `Turns` of work that cannot pause. `job` returns its seconds by phase, and its output."""

    def __init__(self, job: Callable[[], tuple[Mapping[str, float], Any]]) -> None:
        self.steps: dict[str, Steps] = {}
        self.waits: dict[str, Waits] = {}
        self.last_step: list[float] = []
        self.output: Any = None
        self.done = False
        self._job = job

    def advance(self, slices: float) -> None:
        seconds, self.output = self._job()
        self.steps = {phase: [[took]] for phase, took in seconds.items()}
        self.done = True

    def close(self) -> None:
        """Does nothing, since no work is under way between turns."""


def smallest(requests: Requests) -> Request:
    return min((r for group in requests.values() for r in group), key=lambda r: r.size)


def in_turns(requests: Requests) -> list[Request]:
    """Returns all the requests, taking one from each category in turn."""
    return [request for turn in zip_longest(*requests.values()) for request in turn if request]
