"""Defines the costs that `calibrate` plants, and judges whether they were measured as planted."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from adapterbench.commands.options import MOST_LONGER
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.commands import Calibration, Recovery
from adapterbench.schema.events import Measurements, Message
from adapterbench.schema.result import Result
from adapterbench.schema.sections import Overhead
from adapterbench.settings.config import BenchmarkConfig
from adapterbench.stats.estimate import Estimate
from adapterbench.stats.overhead import overall, paired_times
from adapterbench.stats.samples import BASE, Generation

SIZES_PCT = (2, 10)
# A shape says which steps of a generation pay the cost.
SHAPES = ("every token", "prefill only", "every eighth token")
PLANTED = {f"{size}% on {shape}": (size, shape) for size in SIZES_PCT for shape in SHAPES}
"""The size and the shape of each planted cost, by the name of its arm."""

FALSE_ALARM_RATE = 0.01
"""How often a sound machine may fail, over all checks together."""
# Settings that detect an overhead of this size are good enough to compare adapters.
_FINE_ENOUGH_PCT = 2.0

Costs = Mapping[str, Mapping[int, float]]
"""Seconds, by category and then by step."""


@dataclass(frozen=True)
class CalibrateOptions:
    given: Experiment
    """The experiment as the user named it, which the fresh runs repeat."""
    processes: int | None
    """How many fresh runs to do afterwards, each in a new process."""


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


def analyse(experiment: Experiment, measured: Measurements, result: Result) -> None:
    settings = experiment.settings
    summary = Calibration(model_id=settings.model_id, hardware=measured.hardware)
    result.calibration = summary
    if error := result.run_info.error:
        summary.error = f"Failed at stage {measured.stage}: {error}"
        return
    planted = {event.arm: event.costs for event in measured.of_kind(Planted)}
    checks, smallest = check_recovery(measured.generations, planted)

    summary.passed = all(check.passed for check in checks)
    summary.smallest_detectable_pct = None if smallest is None else round(smallest, 2)
    summary.generations = len(measured.generations)
    summary.checks = checks
    summary.advice = [_advice(summary.passed, smallest, settings), *measured.warnings]


def _advice(passed: bool, smallest: float | None, settings: BenchmarkConfig) -> str:
    if smallest is None:
        return "Cannot tell: there were too few samples for an interval. Raise num_inference_runs."
    if not passed:
        return (
            "Do not trust intervals from this machine and these settings. Stop other work, raise "
            "warmup_runs, and calibrate again."
        )

    if smallest <= _FINE_ENOUGH_PCT:
        return "These settings are fine enough to compare adapters on this machine."
    if settings.pairing == "run":
        return "Use --set pairing=step, which resolves far smaller overheads in the same time."
    longer = math.ceil((smallest / _FINE_ENOUGH_PCT) ** 2)
    if longer > MOST_LONGER:
        return f"To detect {_FINE_ENOUGH_PCT:g}%, use a quieter machine or more tokens."
    return (
        f"To detect {_FINE_ENOUGH_PCT:g}%, add --longer {longer} to a run, or use a quieter "
        "machine."
    )


def check_recovery(
    generations: Sequence[Generation], planted: Mapping[str, Costs]
) -> tuple[list[Recovery], float | None]:
    """Returns a check for each arm but the base, and the smallest detectable overhead."""
    base_times = {
        category: paired.total_time for category, paired in paired_times(generations, BASE).items()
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
        found = dict(Overhead.of(recovered.as_change()))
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
