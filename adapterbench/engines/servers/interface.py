"""What the passes need from a server, whichever it is."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from adapterbench.answers.questions import Output, Question
from adapterbench.engines.servers.client import Client
from adapterbench.errors import ServerError
from adapterbench.experiment.arms import ArmSpec
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.events import Report, Skipped
from adapterbench.stats.disturbance import is_disturbed
from adapterbench.stats.samples import DECODE, PREFILL, Steps, Waits
from adapterbench.worker.timing.turns import Requests, Turns

if TYPE_CHECKING:
    from adapterbench.worker.devices import Device

Text = str | list[int]
"""A prompt as text, or as token ids for a server that we started."""
Adapter = str | int | None
"""An adapter's name or id in the server. None is the base."""
TOP_TOKENS = 5
"""How many of the likeliest next tokens a server is asked for."""


@dataclass(frozen=True)
class Completion:
    prompt: Text
    new_tokens: int


@dataclass(frozen=True)
class Reply:
    times: list[float]
    """Seconds to the first token, and then from each to the next."""
    prompt_tokens: int
    text: str
    tokens: list[int] = field(default_factory=list)


class Server(ABC):
    takes_turns = False
    """Whether a generation can pause for another arm's."""
    answers_at_once = 1
    """How many untimed answers it is asked for at a time."""
    context: float = math.inf
    """The most tokens of a request with its answer, if the server says."""

    def __init__(self, client: Client, last_words: Callable[[], str | None] = lambda: None) -> None:
        """Takes as `last_words` a function that says how the server ended, if we started it."""
        self.client = client
        self._last_words = last_words

    @abstractmethod
    def complete(self, adapter: Adapter, completion: Completion) -> Reply:
        """Runs one completion, and times it as a client sees it.

        Raises unless every token was made, and no cache helped.
        """

    @abstractmethod
    def log_probabilities(
        self, adapter: Adapter, prompt: Text, count: int = TOP_TOKENS
    ) -> dict[Any, float]:
        """Returns the log-probabilities of the likeliest next tokens."""

    def cached_log_probabilities(
        self, adapter: Adapter, prompt: list[int], count: int
    ) -> dict[Any, float]:
        """Is like `log_probabilities`, but may reuse what the last prompt shares with this one."""
        return self.log_probabilities(adapter, prompt, count)

    @abstractmethod
    def answer(self, adapter: Adapter, question: Question, limit: int) -> Output:
        """Generates an answer greedily, up to its end or to `limit` tokens."""

    def start(self, adapter: Adapter, completion: Completion, slot: int) -> Turns:
        """Returns a run of the completion. Each run that is under way has its own `slot`."""
        return WholeRequest(self, adapter, completion)

    def cause_of(self, error: ServerError) -> str:
        """Returns why a request failed. A server that we started may know more than its client."""
        return self._last_words() or str(error)

    def require_work(self, asked: int, made: int, cached: int) -> None:
        """Raises unless the server made all the tokens asked for, and took none from a cache."""
        if made != asked:
            raise self.client.error(
                f"made {made} tokens where {asked} were asked for, so the work would be unequal. "
                "It must obey ignore_eos, and have room for the prompt and the output."
            )
        if cached > 0:
            raise self.client.error(
                f"took {cached} tokens of a prompt from a cache, so its time is no prefill. Turn "
                "its prompt cache off."
            )


class WholeRequest:
    """A run that cannot pause, so that its one turn is the whole request."""

    def __init__(self, server: Server, adapter: Adapter, completion: Completion) -> None:
        self.steps: dict[str, Steps] = {}
        self.waits: dict[str, Waits] = {}
        self.last_step: list[float] = []
        self.output: Any = None
        self.done = False
        self._server = server
        self._adapter = adapter
        self._completion = completion

    def advance(self, slices: float = math.inf) -> None:
        # A change of adapter costs time, which a server with one adapter never pays. So an untimed
        # request of one token goes first.
        self._server.complete(self._adapter, Completion(self._completion.prompt[:1], new_tokens=1))
        self.output = self._server.complete(self._adapter, self._completion)
        self._record(self.output.times)

    def close(self) -> None:
        """Does nothing, since no request is open between turns."""

    def _record(self, times: Sequence[float], waited: float | None = None) -> None:
        """Records each time as a step. `waited` is the wait for a core in all of them together."""
        for seconds in times:
            phase = DECODE if self.steps else PREFILL
            self.last_step = [round(seconds, 7)]
            steps = self.steps.setdefault(phase, [])
            if waited is not None:
                waits = self.waits.setdefault(phase, {})
                if is_disturbed(sum(times), waited):
                    waits[len(steps)] = waited
            steps.append(self.last_step)
        self.done = sum(map(len, self.steps.values())) == self._completion.new_tokens


def times_between(arrivals: Sequence[float], tokens: int) -> list[float]:
    """Returns the seconds that each token took, given when the events arrived.

    If a server sends several tokens in one event, they share its time evenly.
    """
    arrivals = arrivals[:tokens]
    moments = np.interp(range(tokens), np.linspace(0, tokens - 1, len(arrivals)), arrivals)
    return list(map(float, np.diff(moments, prepend=0)))


@dataclass(frozen=True)
class Route:
    """The server and the adapters that an arm's requests go to."""

    server: Server
    adapters: Sequence[Adapter] = (None,)
    """A mix has several, with the most popular first."""

    @property
    def adapter_count(self) -> int:
        return len(set(self.adapters) - {None})


@dataclass(frozen=True)
class Deployment:
    """A running server, with the arms and the requests to measure in it."""

    server: Server
    requests: Requests
    arms: dict[str, Adapter]
    mixed: list[Adapter]
    """The adapters that share the server under a mixed load."""
    must_differ: set[str]
    """The arms whose adapters are trained."""
    decode: Callable[[list[int]], str] | None = None
    """Turns tokens into text, where the server gives tokens."""
    questions: Sequence[Question] = ()
    without_lora: Callable[[], AbstractContextManager[Sequence[Server]]] = lambda: nullcontext(())
    """Opens further servers of the same base, with LoRA off. A second one is a control."""
    lora_off_was_named: bool = False
    """Whether the user named those servers, in which case their failure fails the run."""
    device: "Device | None" = None
    """Where the servers run, if that is this machine."""
    as_trained: Callable[[Experiment], Experiment] = lambda experiment: experiment
    """Returns the experiment whose adapters the served ones should equal."""

    def drop(self, arm: ArmSpec, error: Exception, report: Report) -> None:
        """Skips an optional arm, as in `compare`. Raises for any other, and for the last one."""
        if not arm.optional or len(self.arms) == 2:
            raise error
        report(Skipped(arm.name, str(error)))
        dropped = self.arms.pop(arm.name)
        self.mixed[:] = [adapter for adapter in self.mixed if adapter != dropped]

    def routes(self) -> dict[str, Route]:
        return {name: Route(self.server, [adapter]) for name, adapter in self.arms.items()}
