"""One arm's requests at a rate. They go out on schedule, whatever the server has answered.

An arm pauses for the others only when its server is idle. So it meets the very queues that it would
without a pause, where blocks of a fixed length would cut each queue short.
"""

import itertools
import math
import time
from collections.abc import Callable, Collection, Sequence
from concurrent import futures
from functools import partial
from statistics import median
from typing import NamedTuple

from adapterbench.engines.servers.interface import Reply, Route
from adapterbench.engines.servers.schedule import Schedule
from adapterbench.errors import ServerError
from adapterbench.schema.events import LoadBlock

MOST_UNDER_WAY = 1000
# A large server may never be idle. Its turn is then cut short, once the requests sent past its
# block's end are this many, and this many times the number under way.
_LONGEST_OVERRUN = 200
_TIMES_UNDER_WAY = 5
# A server has fallen behind once a first token takes this long, and as long as this many arrivals.
_HOPELESS_S = 5.0
_HOPELESS_ARRIVALS = 12
# It has also fallen behind if its queue grows by this many requests, and by this share of all.
_LEAST_GROWTH = 4
_GROWTH_SHARE = 0.03
# A request is late if this long, and this share of its wait, passed before it was sent.
_LATE_S = 0.01
_LATE_SHARE = 0.1
# The client has missed its schedule if over this share of the requests, and this many, are late.
_MOST_LATE = 0.05
_LATE_BY_CHANCE = 2


class Served(NamedTuple):
    times: list[float]
    """Seconds from its scheduled arrival to the first token, and then from each to the next."""
    late: float
    """Seconds from its scheduled arrival until it was sent."""


Job = futures.Future[Served]


class Sender:
    """Keeps the clock, and sends each request from a thread when it is due."""

    def __init__(self) -> None:
        self._pool = futures.ThreadPoolExecutor(MOST_UNDER_WAY)

    def now(self) -> float:
        return time.perf_counter()

    def send_at(self, due: float, ask: Callable[[], Reply]) -> Job:
        def serve() -> Served:
            late = self.now() - due
            first, *later = ask().times
            return Served([late + first, *later], late)

        time.sleep(max(due - self.now(), 0))
        return self._pool.submit(serve)

    def all_end(self, jobs: Collection[Job], by: float = math.inf) -> bool:
        """Waits for the jobs, at most until the moment `by`, and returns whether all ended."""
        left = max(by - self.now(), 0) if math.isfinite(by) else None
        return not futures.wait(jobs, left).not_done

    def close(self) -> None:
        self._pool.shutdown()


class NoFigure(Exception):
    """Raised when an arm can get no figure at this rate."""

    def __init__(self, cause: str, capacity: float | None = None) -> None:
        super().__init__(cause)
        self.capacity = capacity


class RequestFailed(NoFigure):
    """The server refused a request or died, as opposed to being too slow."""


class Traffic:
    """Sends one arm's requests of a schedule, block by block."""

    def __init__(self, schedule: Schedule, route: Route, sender: Sender) -> None:
        self._schedule = schedule
        self._route = route
        self._sender = sender
        self._ranks = schedule.ranks(len(route.adapters))
        self._served: list[Served] = []
        self._lead_in = 0
        """After a cut, how many requests are sent again, uncounted, to bring the load back."""

    def block(self, number: int) -> LoadBlock:
        """Returns one block's times, and first sends what earlier turns have not served of it."""
        schedule = self._schedule
        indexes = schedule.block(number)
        if len(self._served) < indexes.stop:
            self._take_turn(indexes.stop)
            self._require_punctual()
        if indexes.stop == schedule.count and self._queue_grew():
            raise self._fell_behind(dict(enumerate(self._served)))
        served = self._served[indexes.start : indexes.stop]
        # The block lasts as long as its arrivals, plus what the wait grew by in the meantime.
        backlog = served[-1].times[0] - self._served[max(indexes.start - 1, 0)].times[0]
        seconds = len(served) / schedule.rate + backlog
        return LoadBlock(
            adapters=self._route.adapter_count,
            seconds=seconds,
            requests=[each.times for each in served],
        )

    def _take_turn(self, until: int) -> None:
        """Serves the requests before index `until`, and goes on until the arm may pause."""
        turn = _Turn()
        try:
            end = self._send(until, turn)
            self._sender.all_end(turn.under_way.values())
            turn.collect()
        except ServerError as error:
            raise RequestFailed(self._route.server.cause_of(error)) from None
        finally:
            # Without this wait, the next arm would meet this one's requests.
            self._sender.all_end(turn.under_way.values())
        if self._is_hopeless(turn):
            raise self._fell_behind(turn.served)
        self._served += (turn.served[index] for index in range(len(self._served), end))

    def _send(self, until: int, turn: "_Turn") -> int:
        """Sends a turn's requests, and returns the index at which those that count end."""
        schedule, sender = self._schedule, self._sender
        first = len(self._served) - self._lead_in
        origin = sender.now() - schedule.moment(first)
        end: int | None = None
        self._lead_in = 0
        for index in itertools.count(first):
            turn.collect()
            if self._is_hopeless(turn):
                break
            if len(turn.under_way) == MOST_UNDER_WAY:
                raise NoFigure(f"{MOST_UNDER_WAY:,} requests were under way, the client's limit.")
            if end is None and index == schedule.count:
                end = index
            elif end is None and turn.may_be_cut(index - until):
                end = index
                self._lead_in = 2 * len(turn.under_way)
            due = origin + schedule.moment(index)
            # Arrivals go on until those that count have ended, since they slow them too.
            counted = [job for place, job in turn.under_way.items() if place < (end or index)]
            if index >= until and sender.all_end(counted, by=due):
                break
            adapter = self._route.adapters[self._ranks[index % schedule.count]]
            ask = partial(self._route.server.complete, adapter, schedule.prompt(index))
            turn.under_way[index] = sender.send_at(due, ask)
        return end or index

    def _is_hopeless(self, turn: "_Turn") -> bool:
        """Checks whether a first token took so long that the server has fallen behind."""
        return turn.longest_wait > max(_HOPELESS_S, _HOPELESS_ARRIVALS / self._schedule.rate)

    def _queue_grew(self) -> bool:
        """Checks whether the last quarter's shortest wait is well above the first's median."""
        waits = [each.times[0] for each in self._served]
        quarter = len(waits) // 4
        growth = self._schedule.rate * (min(waits[-quarter:]) - median(waits[:quarter]))
        return growth > max(_LEAST_GROWTH, _GROWTH_SHARE * len(waits))

    def _fell_behind(self, served: dict[int, Served]) -> NoFigure:
        """Returns the error for a server that fell behind, or for the client if that was late."""
        if cause := _why_unpunctual(list(served.values())):
            return NoFigure(cause)
        firsts = [self._schedule.moment(index) + each.times[0] for index, each in served.items()]
        capacity = len(firsts) / (max(firsts) - self._schedule.moment(min(served)))
        cause = f"The server fell behind: it got through {capacity:.3g} requests a second."
        return NoFigure(cause, capacity)

    def _require_punctual(self) -> None:
        """Raises if too many requests were sent late.

        They are counted against the whole schedule, so that one early stall does not end it.
        """
        if cause := _why_unpunctual(self._served, self._schedule.count):
            raise NoFigure(cause)


class _Turn:
    """The requests of one arm's turn, by their index in the schedule."""

    def __init__(self) -> None:
        self.under_way: dict[int, Job] = {}
        self.served: dict[int, Served] = {}
        self.longest_wait = self._latest_wait = self._total_wait = 0.0

    def collect(self) -> None:
        """Moves the finished requests to `served`, and raises the error of one that failed."""
        for index in [index for index, job in self.under_way.items() if job.done()]:
            self.served[index] = self.under_way.pop(index).result()
            self._latest_wait = self.served[index].times[0]
            self._total_wait += self._latest_wait
            self.longest_wait = max(self.longest_wait, self._latest_wait)

    def may_be_cut(self, overrun: int) -> bool:
        """Checks whether the turn may be cut short, `overrun` requests past its block's end.

        It never may while the waits grow, since a cut would clear the queue.
        """
        is_long = overrun >= max(_LONGEST_OVERRUN, _TIMES_UNDER_WAY * len(self.under_way))
        # The latest wait must be at most the mean wait, with a thousandth to spare.
        return is_long and self._latest_wait * len(self.served) <= 1.001 * self._total_wait


def _why_unpunctual(served: Sequence[Served], among: int = 0) -> str | None:
    """Returns a message if the client sent too many requests late, and otherwise None.

    The share of late requests is taken of `among`, or else of those that were served.
    """
    late = [each.late for each in served if each.late > max(_LATE_S, _LATE_SHARE * each.times[0])]
    total = among or len(served)
    if len(late) <= max(_LATE_BY_CHANCE, _MOST_LATE * total):
        return None
    return (
        f"The client could not keep its schedule: {len(late):,} of {len(served):,} requests left "
        f"late, by up to {1000 * max(late):,.0f} ms. Give it a free core, or lower the rate."
    )
