"""Judges whether costs of known size came back as planted."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from adapterbench.analysis.figures import overhead
from adapterbench.schema.calibration import Recovery
from adapterbench.schema.messages import Message
from adapterbench.stats.compare import compare, overall
from adapterbench.stats.estimate import Estimate
from adapterbench.stats.samples import BASE, Generation

SIZES_PCT = (2, 10)
SHAPES = ("every token", "prefill only", "every eighth token")
PLANTED = {f"{size}% on {shape}": (size, shape) for size in SIZES_PCT for shape in SHAPES}
FALSE_ALARM_RATE = 0.01

Costs = Mapping[str, Mapping[int, float]]
"""Seconds, by category and then by step."""


class Planted(Message):
    """Reports the costs that were planted in one arm."""

    arm: str
    costs: Costs


def spread_cost(shape: str, seconds: float, steps: int) -> dict[int, float]:
    """Divides one generation's cost over its steps, and returns the seconds for each step.

    With "every eighth token", a generation of fewer than eight steps pays on its last step.
    """
    paying = {
        "every token": range(steps),
        "prefill only": range(1),
        "every eighth token": range(7, steps, 8) or range(steps - 1, steps),
    }[shape]
    return dict.fromkeys(paying, seconds / len(paying))


def judge(
    generations: Sequence[Generation], planted: Mapping[str, Costs]
) -> tuple[list[Recovery], float | None]:
    """Returns a check for each arm but the base, and the smallest detectable overhead."""
    base_times = {
        category: paired.total_time for category, paired in compare(generations, BASE).items()
    }
    arms = [arm for arm in generations[0].arms if arm != BASE]
    # Seven checks at 95% each would fail a sound machine in three runs out of ten.
    confidence = 1 - FALSE_ALARM_RATE / len(arms)
    checks = []
    estimates = [overall(generations, arm) for arm in arms]
    for arm, recovered in zip(arms, estimates, strict=True):
        costs = planted.get(arm, {})
        truth = fmean(
            100 * sum(costs.get(category, {}).values()) / base_time
            for category, base_time in base_times.items()
        )
        bounds = recovered.interval(confidence)
        passed = bounds is not None and bounds[0] <= truth <= bounds[1]
        found = dict(overhead(recovered))
        checks.append(Recovery(name=arm, planted_pct=round(truth, 3), passed=passed, **found))
    # In a single generation, a cost that falls on a few steps cannot be told from noise.
    uneven_shapes = SHAPES[1:]
    evenly_spread = [
        estimate
        for arm, estimate in zip(arms, estimates, strict=True)
        if not arm.endswith(uneven_shapes)
    ]
    return checks, _smallest_detectable(evenly_spread)


def _smallest_detectable(estimates: Sequence[Estimate]) -> float | None:
    """Returns the overhead whose 95% interval would exclude zero in four runs out of five."""
    variances = [e.variance for e in estimates if e.variance is not None]
    if len(variances) < len(estimates):
        return None
    freedom = fmean(estimate.degrees_of_freedom for estimate in estimates)
    null = Estimate(
        value=0.0,
        variance=fmean(variances),
        degrees_of_freedom=freedom,
        allowance=estimates[0].allowance,
    )
    # The two-sided 60% point is the one-sided 80% point.
    return (null.half_width(0.95) or 0.0) + (null.half_width(0.6) or 0.0)
