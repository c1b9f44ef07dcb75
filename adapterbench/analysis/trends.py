"""Warnings of changes in the course of a measurement, whatever its purpose and its arms."""

from collections.abc import Iterator, Sequence

from adapterbench.schema.messages import TIMING, TRAFFIC, Measurements, Timed
from adapterbench.stats import trends
from adapterbench.stats.disturbance import waits_for_itself
from adapterbench.stats.samples import BASE, Generation

_DRIFT_RATIO = 1.25
_COLD_START_RATIO = 1.3


def trend_warnings(measured: Measurements) -> Iterator[str]:
    for purpose in dict.fromkeys(event.purpose for event in measured.of_kind(Timed)):
        generations = [event.generation for event in measured.timed(purpose)]
        if purpose == TIMING:
            yield from _warnings(generations)
        # A block of traffic takes as long as its schedule says, so its time shows no trend.
        elif len(generations[0].arms) > 1 and purpose != TRAFFIC:
            where = purpose.replace("_", " ")
            yield from (f"In the {where} pass: {text}" for text in _warnings(generations))


def _warnings(generations: Sequence[Generation]) -> Iterator[str]:
    arms = generations[0].arms
    reference, *others = arms
    drift = trends.speed_drift(generations, reference)
    if drift and not 1 / _DRIFT_RATIO < drift < _DRIFT_RATIO:
        subject = "The base's step time" if reference == BASE else f"The step time of {reference}"
        yield (
            f"{subject} drifted by {drift - 1:+.0%} during the run. Pairing cancels "
            "that in the overheads, but not in the times. Look for throttling or other load."
        )
    for arm in others:
        for one, other in ((arm, reference), (reference, arm)):
            if waits_for_itself(generations, one, other):
                yield (
                    f"The threads of {one} waited for a core far more often than those of {other}, "
                    "so they compete. That counts as its cost. Try a lower num_threads."
                )
        if halves := trends.overhead_drift(generations, arm, reference):
            yield (
                f"The overhead of {arm} drifted from {halves[0]:+.1f}% to {halves[1]:+.1f}% during "
                "the run. Run it again on a quiet machine, with more warmup_runs."
            )
    cold = [
        arm
        for arm in arms
        if (trends.first_round_excess(generations, arm) or 0) > _COLD_START_RATIO
    ]
    if cold:
        yield (
            f"The first timed round of {', '.join(cold)} was much slower than the rest, so warm-up "
            "may not have finished. Raise warmup_runs."
        )
