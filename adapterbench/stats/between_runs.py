"""The scatter between fresh runs, beyond what each one's own noise explains."""

import math
from collections.abc import Sequence
from statistics import fmean

from scipy.special import chdtri

from adapterbench.stats.estimate import ASSUMED, Allowance, Estimate

# A few runs can agree by luck, so the total variance is taken at its upper 80% limit, and neither
# part goes below a third of what is otherwise assumed.
_CONFIDENCE = 0.8
_LEAST = Allowance(ASSUMED.points / 3, ASSUMED.share / 3)
# A smaller overhead says nothing about the share.
_LARGE_ENOUGH_PCT = 5.0


def measured_allowance(controls: Sequence[Estimate], adapters: Sequence[Estimate]) -> Allowance:
    """A control, whose true overhead is zero, gives the points. The adapter gives the share."""
    points = max(_excess(controls, 0.0, len(controls)), _LEAST.points)
    overhead = fmean(estimate.value for estimate in adapters)
    excess = _excess(adapters, overhead, len(adapters) - 1)
    if abs(overhead) < _LARGE_ENOUGH_PCT:
        return Allowance(round(max(points, excess), 3), ASSUMED.share, len(controls))
    share = math.sqrt(max(excess**2 - points**2, 0)) / abs(overhead)
    return Allowance(round(points, 3), round(max(share, _LEAST.share), 4), len(controls))


def _excess(estimates: Sequence[Estimate], centre: float, freedom: int) -> float:
    total = sum((estimate.value - centre) ** 2 for estimate in estimates) / chdtri(
        freedom, _CONFIDENCE
    )
    return math.sqrt(max(total - fmean(estimate.variance or 0.0 for estimate in estimates), 0))
