"""The scatter between fresh runs, beyond what each one's own noise explains."""

import math
from collections.abc import Sequence
from statistics import fmean

from scipy.special import chdtri

from adapterbench.stats.estimate import ASSUMED, Allowance, Estimate

# A few runs can agree by luck, so the total variance is taken at its upper 80% limit, and neither
# part goes below a third of what is otherwise assumed.
_CONFIDENCE = 0.8
_MIN_ALLOWANCE = Allowance(ASSUMED.points / 3, ASSUMED.share / 3)
# A smaller overhead says nothing about the share.
_LARGE_ENOUGH_PCT = 5.0


def measured_allowance(controls: Sequence[Estimate], adapters: Sequence[Estimate]) -> Allowance:
    """Returns the scatter between runs, given the estimates of several fresh runs.

    The control, whose true overhead is zero, gives the fixed part (`points`). The adapter gives the
    part that grows with the overhead (`share`).
    """
    points = max(_excess(controls, 0.0, len(controls)), _MIN_ALLOWANCE.points)
    overhead = fmean(estimate.value for estimate in adapters)
    excess = _excess(adapters, overhead, len(adapters) - 1)
    if abs(overhead) < _LARGE_ENOUGH_PCT:
        return Allowance(
            points=round(max(points, excess), 3), share=ASSUMED.share, processes=len(controls)
        )
    share = math.sqrt(max(excess**2 - points**2, 0)) / abs(overhead)
    return Allowance(
        points=round(points, 3),
        share=round(max(share, _MIN_ALLOWANCE.share), 4),
        processes=len(controls),
    )


def _excess(estimates: Sequence[Estimate], centre: float, freedom: int) -> float:
    """Returns the standard deviation about `centre` that noise within the runs does not explain."""
    squares = sum((estimate.value - centre) ** 2 for estimate in estimates)
    total_variance = squares / chdtri(freedom, _CONFIDENCE)
    within_variance = fmean(estimate.variance or 0.0 for estimate in estimates)
    return math.sqrt(max(total_variance - within_variance, 0))
