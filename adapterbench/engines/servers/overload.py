"""Sees in seconds that a rate is far beyond a server, by sending it small bursts first.

At such a rate, hundreds of requests would queue before the first was late, and serving them would
take minutes.
"""

from functools import partial

from adapterbench.engines.servers.interface import Route
from adapterbench.engines.servers.schedule import Schedule
from adapterbench.engines.servers.traffic import MOST_UNDER_WAY, NoFigure, Sender
from adapterbench.errors import ServerError

# A rate of up to this many times the server's is sent as scheduled. Its queue grows slowly.
_WITHIN_REACH = 3
# A server is at its limit once a burst this many times as large is hardly served any faster.
_GROWTH = 3
_LEAST_GAIN = 1.3


def require_within_reach(schedule: Schedule, route: Route, sender: Sender) -> None:
    """Raises `NoFigure` if the server stays far below the rate, however much it may batch."""
    size = 1
    best = 0.0
    while size < MOST_UNDER_WAY:
        try:
            rate = _rate_of_a_burst(size, schedule, route, sender)
        except ServerError:
            # The scheduled requests will meet this too, and say what it is.
            return
        if _WITHIN_REACH * rate >= schedule.rate:
            return
        if size > _GROWTH and rate < _LEAST_GAIN * best:
            capacity = max(rate, best)
            cause = f"That overloads the server, which gets through {capacity:.3g} a second."
            raise NoFigure(cause, capacity)
        best = max(rate, best)
        size *= _GROWTH


def _rate_of_a_burst(size: int, schedule: Schedule, route: Route, sender: Sender) -> float:
    """Sends `size` requests at once, and returns how many were served a second."""
    started = sender.now()
    ranks = schedule.ranks(len(route.adapters))
    jobs = []
    for index in range(size):
        adapter = route.adapters[ranks[index % schedule.count]]
        ask = partial(route.server.complete, adapter, schedule.prompt(index))
        jobs.append(sender.send_at(started, ask))
    sender.all_end(jobs)
    return size / max(sum(job.result().times) for job in jobs)
