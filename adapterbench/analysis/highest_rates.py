"""The highest request rate at which each arm holds the latency target.

A rate's headroom is the target over the latency, so the target holds from 1 upwards. In a queue it
falls about evenly with the rate, to 0 at the server's capacity. So lines join the rates tried.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from scipy.special import betaincinv, ndtri

from adapterbench.analysis.concurrency import Blocks, blocks_by_rate, strains, with_interval
from adapterbench.experiment.settings import LatencyTarget
from adapterbench.schema.concurrency import HighestRate
from adapterbench.schema.messages import Measurements, RateEnded

Point = tuple[float, float]
"""A rate and its headroom."""
# The capacity is read from one spell of falling behind, which may be a short one.
_LEAST_OF_CAPACITY = 0.8


def highest_rates(measured: Measurements, target: LatencyTarget | None) -> list[HighestRate] | None:
    if target is None:
        return None
    by_rate, found = blocks_by_rate(measured), []
    ends = {end.arm: end for end in measured.of_kind(RateEnded)}
    for arm in dict.fromkeys([*(arm for arms in by_rate.values() for arm in arms), *ends]):
        own = {rate: arms[arm] for rate, arms in by_rate.items() if arm in arms}
        points = [_points(rate, blocks, target) for rate, blocks in own.items()]
        least, likely, most = ([each[n] for each in points] for n in range(3))
        if (end := ends.get(arm)) and end.capacity is not None:
            capacity = min(end.capacity, end.request_rate)
            least.append((_LEAST_OF_CAPACITY * capacity, 0))
            likely.append((capacity, 0))
            most.append((min(capacity / _LEAST_OF_CAPACITY, end.request_rate), 0))
        if not likely:
            continue
        (rate, is_least), (high, is_open) = _crossing(likely), _crossing(most)
        found.append(
            HighestRate(
                arm=arm,
                adapters=end.adapters if end else next(iter(own.values()))[0].adapters,
                request_rate=max(own) if is_least else rate,
                is_least=is_least,
                range=(_crossing(least)[0] or 0, None if is_open else high or most[0][0]),
            )
        )
    return found or None


def _points(rate: float, blocks: Blocks, target: LatencyTarget) -> tuple[Point, Point, Point]:
    """The least that may hold, the estimate, and the most.

    A schedule of n requests keeps to its rate exactly. Real traffic strays from it by 1 / sqrt(n)
    over as long a time, and its busier spells decide the target. So it stands for a lower rate.
    """
    least, likely, most = _headroom(blocks, target)
    strays = sum(len(block.requests) for block in blocks) ** -0.5
    busier = float(ndtri(target.share))
    return (
        (rate / (1 + (busier + 1) * strays), least),
        (rate / (1 + busier * strays), likely),
        (rate, most),
    )


def _headroom(blocks: Blocks, target: LatencyTarget) -> tuple[float, float, float]:
    """The rounds' scatter sees that neighbours in a queue wait alike, but can be small by luck.

    So the range is never narrower than that of as many independent requests.
    """

    def strain(kept: Blocks) -> float:
        return float(np.quantile(strains(kept, target), target.share))

    likely, bounds = with_interval(blocks, strain)
    every = strains(blocks, target)
    rank = target.share * (len(every) + 1)
    shares = betaincinv(rank, len(every) + 1 - rank, [0.025, 0.975])
    extremes = np.clip([*np.quantile(every, shares), *(bounds or ())], 1e-9, None)
    return 1 / extremes.max(), 1 / max(likely, 1e-9), 1 / extremes.min()


def _crossing(points: Sequence[Point]) -> tuple[float | None, bool]:
    """Where the headroom first falls below 1, and whether that is beyond the last rate."""
    if points[0][1] < 1:
        return None, False
    for (low, spare), (high, short) in pairwise(points):
        if short < 1:
            return round(low + max(high - low, 0) * (spare - 1) / (spare - short), 3), False
    return points[-1][0], True
