"""A server's figures under load, and the cost of enabling LoRA in it.

A block is the requests that one arm serves in one turn, and a round has one block for each arm.
Rounds are the repeats, since requests in one block slow each other.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from statistics import fmean

import numpy as np

from adapterbench.experiment.arms import LORA_OFF, LORA_OFF_AGAIN
from adapterbench.schema.concurrency import Enabling, LoadFigure, UnderLoad
from adapterbench.schema.events import ENABLING, LOAD, TRAFFIC, LoadBlock, Measurements, RateEnded
from adapterbench.schema.sections import Overhead
from adapterbench.settings.values import LatencyTarget
from adapterbench.stats.change import Interval
from adapterbench.stats.estimate import Estimate, compounded, significant
from adapterbench.stats.overhead import jackknife, overall
from adapterbench.stats.pairs import Array, Mask
from adapterbench.stats.samples import BASE, with_arms

Blocks = Sequence[LoadBlock]
"""The blocks of one arm at one load, one for each round."""
Statistic = Callable[[Blocks], float]

_FEWEST_FOR_A_P99 = 100
# This is how far two processes of one server differ by chance, as a standard deviation in points.
# Sampling inside them cannot see that. `benchmarks.traffic control` checks it against real ones.
_BETWEEN_PROCESSES = 2.0


def under_load(
    measured: Measurements, target: LatencyTarget | None = None
) -> list[UnderLoad] | None:
    rows: list[UnderLoad] = []
    between = between_processes(measured)
    for clients, by_arm in _blocks(measured, LOAD).items():
        for row in _rows(by_arm, between):
            rows.append(row.model_copy(update={"clients": int(clients)}))
    for rate, by_arm in blocks_by_rate(measured).items():
        for row in _rows(by_arm, between * _queue_amplification(by_arm, measured)):
            row.request_rate = rate
            if target:
                row.within_target = significant(fmean(strains(by_arm[row.arm], target) <= 1))
            rows.append(row)
    for end in measured.of_kind(RateEnded):
        rows.append(
            UnderLoad(
                request_rate=end.request_rate, arm=end.arm, adapters=end.adapters, ended=end.cause
            )
        )
    return sorted(rows, key=lambda row: row.request_rate or 0) or None


def blocks_by_rate(measured: Measurements) -> dict[float, dict[str, list[LoadBlock]]]:
    """Returns the blocks by rate and arm, without arms that did not last through a rate."""
    found = _blocks(measured, TRAFFIC)
    for end in measured.of_kind(RateEnded):
        found.get(end.request_rate, {}).pop(end.arm, None)
    return found


def strains(blocks: Blocks, target: LatencyTarget) -> Array:
    """Returns each request's latency as a share of the target, so that over 1 is a miss.

    The target has two limits, and the larger of the two shares counts.
    """
    first_limit_s = (target.first_token_ms or np.inf) / 1000
    gap_limit_s = (target.between_tokens_ms or np.inf) / 1000
    requests = (times for block in blocks for times in block.requests)
    return np.array(
        [max(times[0] / first_limit_s, fmean(times[1:] or [0]) / gap_limit_s) for times in requests]
    )


def with_interval(blocks: Blocks, statistic: Statistic) -> tuple[float, Interval | None]:
    return _jackknife_over_rounds(lambda kept: statistic(list(compress(blocks, kept))), len(blocks))


def _blocks(measured: Measurements, purpose: str) -> dict[float, dict[str, list[LoadBlock]]]:
    """Returns the blocks by load (a number of clients, or a rate), and then by arm."""
    found: dict[float, dict[str, list[LoadBlock]]] = {}
    for event in measured.timed(purpose):
        by_arm = found.setdefault(float(event.generation.category), {})
        for arm, block in event.outputs.items():
            if block:
                by_arm.setdefault(arm, []).append(block)
    return found


def _queue_amplification(by_arm: dict[str, list[LoadBlock]], measured: Measurements) -> float:
    """Returns the factor by which a queue magnifies a difference in speed.

    It does so about as much as it lengthens a request.
    """
    if LORA_OFF not in by_arm:
        return 1.0
    loaded = fmean(sum(times) for block in by_arm[LORA_OFF] for times in block.requests)
    return 1 + loaded / fmean(generation.total(BASE) for generation in measured.generations)


def _rows(by_arm: dict[str, list[LoadBlock]], between: float) -> Iterator[UnderLoad]:
    """Yields each arm's figures at one load.

    `between` is the standard deviation between two servers. It widens only the intervals of the
    arm with LoRA off, which has a server of its own.
    """
    for arm, blocks in by_arm.items():
        base = None if arm == BASE else by_arm.get(BASE)
        figure = partial(_figure, blocks, base, between if arm == LORA_OFF else 0.0)
        count = sum(len(block.requests) for block in blocks)
        row = UnderLoad(
            arm=arm,
            adapters=blocks[0].adapters,
            rounds=len(blocks),
            requests=count,
            time_to_first_token=figure(_mean(_first_tokens)),
            time_to_first_token_p90=figure(_percentile(_first_tokens, 90)),
            tokens_per_second=figure(partial(_count_per_second, len)),
            requests_per_second=figure(partial(_count_per_second, lambda times: 1)),
        )
        if count >= _FEWEST_FOR_A_P99:
            row.time_to_first_token_p99 = figure(_percentile(_first_tokens, 99))
        if all(_gaps([block]) for block in blocks):
            row.time_between_tokens = figure(_mean(_gaps))
            row.time_between_tokens_p99 = figure(_percentile(_gaps, 99))
        yield row


def _first_tokens(blocks: Blocks) -> list[float]:
    return [times[0] for block in blocks for times in block.requests]


def _gaps(blocks: Blocks) -> list[float]:
    return [gap for block in blocks for times in block.requests for gap in times[1:]]


def _mean(values: Callable[[Blocks], list[float]]) -> Statistic:
    return lambda blocks: fmean(values(blocks))


def _percentile(values: Callable[[Blocks], list[float]], which: int) -> Statistic:
    return lambda blocks: float(np.percentile(values(blocks), which))


def _count_per_second(count: Callable[[list[float]], int], blocks: Blocks) -> float:
    done = sum(count(times) for block in blocks for times in block.requests)
    return done / max(sum(block.seconds for block in blocks), 1e-9)


def _figure(own: Blocks, base: Blocks | None, between: float, statistic: Statistic) -> LoadFigure:
    value, bounds = with_interval(own, statistic)
    figure = LoadFigure(value=value, value_ci=bounds)
    if base:

        def ratio_among(kept: Mask) -> float:
            ours = statistic(list(compress(own, kept)))
            theirs = statistic(list(compress(base, kept)))
            return ours / max(theirs, 1e-9)

        ratio, bounds = _jackknife_over_rounds(ratio_among, len(own), between)
        figure.change_pct = _percent(ratio)
        figure.change_ci_pct = (_percent(bounds[0]), _percent(bounds[1])) if bounds else None
    return figure


def _jackknife_over_rounds(
    among: Callable[[Mask], float], rounds: int, between: float = 0.0
) -> tuple[float, Interval | None]:
    """Returns a positive statistic, with an interval that is symmetric in its logarithm.

    `among` computes the statistic from the rounds that a mask keeps.
    """

    def logarithm(kept: Mask) -> Array:
        return 100 * np.log([max(among(kept), 1e-9)])

    def from_logarithm(value: float) -> float:
        return significant(float(np.exp(min(value / 100, 50))))

    [whole] = logarithm(np.ones(rounds, dtype=bool))
    if rounds == 1:
        return from_logarithm(whole), None
    [influence] = jackknife(logarithm, rounds).T
    estimate = Estimate(
        0.0,
        variance=float(influence @ influence),
        degrees_of_freedom=len(influence) - 1,
        between_runs=between or None,
    )
    half = estimate.half_width() or 0.0
    return from_logarithm(whole), (from_logarithm(whole - half), from_logarithm(whole + half))


def _percent(ratio: float) -> float:
    return round(100 * (ratio - 1), 3)


def cost_of_enabling(measured: Measurements, subject: str | None) -> Enabling | None:
    if (enabling := _against_lora_off(measured, BASE)) is None:
        return None
    between = between_processes(measured)
    enabling = replace(enabling, between_runs=math.hypot(enabling.between, between))
    found = Enabling(
        enabling=Overhead.of(enabling.as_change()), between_processes_sd=round(between, 3)
    )
    if control := _against_lora_off(measured, LORA_OFF_AGAIN):
        found.control = Overhead.of(replace(control, between_runs=_BETWEEN_PROCESSES).as_change())
    if subject and with_arms(measured.generations, subject):
        using = overall(measured.generations, subject)
        found.using = Overhead.of(using.as_change())
        found.total = Overhead.of(compounded(enabling, using).as_change())
    return found


def between_processes(measured: Measurements) -> float:
    """Returns the standard deviation between two processes of a server, in points.

    It is the assumed one, or more if this run's control differs by more than its noise explains.
    """
    control = _against_lora_off(measured, LORA_OFF_AGAIN) or Estimate(0.0)
    return math.sqrt(max(control.value**2 - (control.variance or 0), _BETWEEN_PROCESSES**2))


def _against_lora_off(measured: Measurements, arm: str) -> Estimate | None:
    generations = with_arms((event.generation for event in measured.timed(ENABLING)), arm)
    return overall(generations, arm, LORA_OFF) if generations else None
