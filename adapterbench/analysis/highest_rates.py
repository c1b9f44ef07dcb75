"""The highest request rate at which each arm holds the latency target.

A rate's headroom is the target divided by the latency, so the target holds from 1 upwards. In a
queue, headroom falls about linearly with the rate, to 0 at the server's capacity. So it is
interpolated linearly between the rates that were tried.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from scipy.special import betaincinv, ndtri

from adapterbench.analysis.load import Blocks, blocks_by_rate, strains, with_interval
from adapterbench.schema.concurrency import HighestRate
from adapterbench.schema.events import Measurements, RateEnded
from adapterbench.settings.values import LatencyTarget

Point = tuple[float, float]
"""A rate and its headroom."""
# The capacity is read from one spell of falling behind, which may be a short one.
_CAPACITY_MARGIN = 0.8


def highest_rates(measured: Measurements, target: LatencyTarget | None) -> list[HighestRate] | None:
    if target is None:
        return None
    by_rate = blocks_by_rate(measured)
    ends = {end.arm: end for end in measured.of_kind(RateEnded)}
    measured_arms = [arm for arms in by_rate.values() for arm in arms]
    found = []
    for arm in dict.fromkeys([*measured_arms, *ends]):
        own = {rate: arms[arm] for rate, arms in by_rate.items() if arm in arms}
        points = [_points(rate, blocks, target) for rate, blocks in own.items()]
        least = [point for point, _, _ in points]
        likely = [point for _, point, _ in points]
        most = [point for _, _, point in points]
        end = ends.get(arm)
        if end and end.capacity is not None:
            capacity = min(end.capacity, end.request_rate)
            least.append((_CAPACITY_MARGIN * capacity, 0))
            likely.append((capacity, 0))
            most.append((min(capacity / _CAPACITY_MARGIN, end.request_rate), 0))
        if not likely:
            continue
        rate, is_least = _crossing(likely)
        low, _ = _crossing(least)
        high, is_open = _crossing(most)
        upper_limit = None if is_open else (high or most[0][0])
        found.append(
            HighestRate(
                arm=arm,
                adapters=end.adapters if end else next(iter(own.values()))[0].adapters,
                request_rate=max(own) if is_least else rate,
                is_least=is_least,
                range=(low or 0, upper_limit),
            )
        )
    return found or None


def _points(rate: float, blocks: Blocks, target: LatencyTarget) -> tuple[Point, Point, Point]:
    """Returns the pessimistic, the likely and the optimistic point for one rate.

    A schedule of n requests keeps to its rate exactly. Real traffic strays from it by 1 / sqrt(n)
    over as long a time, and its busier spells decide the target. So a schedule stands for a lower
    rate of real traffic.
    """
    least, likely, most = _headroom(blocks, target)
    rate_error = sum(len(block.requests) for block in blocks) ** -0.5
    z_score = float(ndtri(target.share))
    return (
        (rate / (1 + (z_score + 1) * rate_error), least),
        (rate / (1 + z_score * rate_error), likely),
        (rate, most),
    )


def _headroom(blocks: Blocks, target: LatencyTarget) -> tuple[float, float, float]:
    """Returns the headroom's lower limit, its estimate and its upper limit.

    The scatter between rounds allows for neighbours in a queue waiting alike, but it can be small
    by luck. So the range is never narrower than that of as many independent requests.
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
    """Returns the rate at which the headroom falls below 1, and whether it never does.

    The rate is None if the first point is already below 1, and is the last rate if no point is.
    """
    if points[0][1] < 1:
        return None, False
    for (low, low_headroom), (high, high_headroom) in pairwise(points):
        if high_headroom < 1:
            beyond_low = max(high - low, 0) * (low_headroom - 1) / (low_headroom - high_headroom)
            return round(low + beyond_low, 3), False
    return points[-1][0], True
