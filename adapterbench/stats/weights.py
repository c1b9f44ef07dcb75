"""How far to trust each pair of timings.

The arrays have a row for each repeat of like work and a column for each place in it: one slice of
one step. A real cost comes back in the same column in every row, and a disturbance does not. So
weights compare a time only with its own column, and never discount a column as a whole. Both
weightings treat the two arms alike, so equal arms give no bias. A `prior` scales whole rows.
"""

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

# In logarithms: a pair that took 1.8 times its column's best keeps a quarter of its weight.
_SLOW = 0.6
# In robust standard deviations: a pair whose ratio is this far from its column's keeps half.
_ODD = 1.5
_MAD_TO_SD = 1.4826


def robust_weights(arm: Array, base: Array, prior: Array | float = 1.0) -> Array:
    """Discounts a pair if either side was slow, or if the two disagree more than usual."""
    calm = prior * _falling(np.maximum(_excess(arm), _excess(base)))
    ratios = np.log(arm / base)
    # Among two or three rows, one disturbed pair would drag a column's own mean far enough to hide.
    centre = np.median(ratios)
    scale = max(_MAD_TO_SD * float(np.median(np.abs(ratios - centre))), 1e-3)
    for _ in range(3):
        weights = _normalised(calm / (1 + ((ratios - centre) / (_ODD * scale)) ** 2))
        centre = (weights * ratios).sum(axis=0)
    return weights


def ambient_weights(arm: Array, base: Array, prior: Array | float = 1.0) -> Array:
    """Discounts only stretches in which both sides were slow, and so keeps an arm's spikes."""
    both = np.pad(np.minimum(_excess(arm), _excess(base)), ((0, 0), (1, 1)))
    nearby = np.maximum.reduce([both[:, :-2], both[:, 1:-1], both[:, 2:]])
    return _normalised(prior * _falling(2 * nearby))


def discounted_time(arm: Array, base: Array) -> Array:
    """The arm's time, outside slow stretches, that the robust weights leave out.

    Noise hits both arms, so these sum to about zero. A cost at changing places does not.
    """
    robust = robust_weights(arm, base)
    ratio = (robust * arm).sum(axis=0) / (robust * base).sum(axis=0)
    return np.asarray(len(arm) * ambient_weights(arm, base) * (arm - ratio * base))


def _excess(times: Array) -> Array:
    return np.asarray(np.log(times / times.min(axis=0)))


def _falling(excess: Array) -> Array:
    return 1 / (1 + (excess / _SLOW) ** 2) ** 2


def _normalised(weights: Array) -> Array:
    return np.asarray(weights / weights.sum(axis=0))
