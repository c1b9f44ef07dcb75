"""Figures under load. Rounds are the repeats, since requests in one block slow each other."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from statistics import fmean

import numpy as np

from adapterbench.analysis.raw import significant
from adapterbench.schema.concurrency import LoadFigure, UnderLoad
from adapterbench.schema.messages import LOAD, LoadBlock, Measurements
from adapterbench.stats.compare import jackknife
from adapterbench.stats.estimate import Estimate, Interval
from adapterbench.stats.pairs import Array, Mask
from adapterbench.stats.samples import BASE

Statistic = Callable[[Sequence[LoadBlock]], float]


def under_load(measured: Measurements) -> list[UnderLoad] | None:
    rows, events = [], measured.timed(LOAD)
    for clients in dict.fromkeys(event.generation.size for event in events):
        rounds = [event.outputs for event in events if event.generation.size == clients]
        for arm, block in rounds[0].items():
            figure, decodes = partial(_figure, rounds, arm), bool(_gaps([block]))
            rows.append(
                UnderLoad(
                    clients=clients,
                    arm=arm,
                    adapters=block.adapters,
                    rounds=len(rounds),
                    time_to_first_token=figure(_first_token),
                    time_between_tokens=figure(_mean_gap) if decodes else None,
                    time_between_tokens_p99=figure(_long_gap) if decodes else None,
                    tokens_per_second=figure(_throughput),
                )
            )
    return rows or None


def _first_token(blocks: Sequence[LoadBlock]) -> float:
    return fmean(times[0] for block in blocks for times in block.requests)


def _gaps(blocks: Sequence[LoadBlock]) -> list[float]:
    return [gap for block in blocks for times in block.requests for gap in times[1:]]


def _mean_gap(blocks: Sequence[LoadBlock]) -> float:
    return fmean(_gaps(blocks))


def _long_gap(blocks: Sequence[LoadBlock]) -> float:
    return float(np.percentile(_gaps(blocks), 99))


def _throughput(blocks: Sequence[LoadBlock]) -> float:
    tokens = sum(len(times) for block in blocks for times in block.requests)
    return tokens / sum(block.seconds for block in blocks)


def _figure(rounds: Sequence[dict[str, LoadBlock]], arm: str, statistic: Statistic) -> LoadFigure:
    def logarithms(kept: Mask) -> Array:
        own, base = (
            max(statistic([blocks[name] for blocks in compress(rounds, kept)]), 1e-9)
            for name in (arm, BASE)
        )
        return 100 * np.log([own, own / base])

    whole = logarithms(np.ones(len(rounds), dtype=bool))
    moves = jackknife(logarithms, len(rounds)).T if len(rounds) > 1 else (None, None)
    (value, value_ci), (ratio, ratio_ci) = map(_unlogged, whole, moves)
    figure = LoadFigure(value=value, value_ci=value_ci)
    if arm != BASE:
        figure.change_pct = _percent(ratio)
        figure.change_ci_pct = ratio_ci and (_percent(ratio_ci[0]), _percent(ratio_ci[1]))
    return figure


def _unlogged(logarithm: float, moves: Array | None) -> tuple[float, Interval | None]:
    def plain(value: float) -> float:
        return significant(float(np.exp(min(value / 100, 50))))

    half = None
    if moves is not None:
        half = Estimate(0.0, float(moves @ moves), len(moves) - 1).half_width()
    return plain(logarithm), (plain(logarithm - half), plain(logarithm + half)) if half else None


def _percent(ratio: float) -> float:
    return round(100 * (ratio - 1), 3)
