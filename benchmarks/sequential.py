"""The plain baseline: time the base, then time the adapter. Prints JSON.

python -m benchmarks.sequential PATH WALL_SECONDS
"""

import itertools
import json
import sys
import time
from typing import Any

import numpy as np
import psutil
from scipy.special import stdtrit

from adapterbench.engines.transformers.passes.bench import Bench, set_up
from adapterbench.experiment.loading import load_one
from adapterbench.settings.layers import parse_assignments
from benchmarks.common import plain_generate


def time_rounds(bench: Bench, model: Any, until: float) -> Any:
    """Seconds, with a row for each round and a column for each category."""
    rounds: list[list[float]] = []
    for turn in itertools.count():
        if turn >= 2 and time.time() + sum(rounds[-1]) / 2 > until:
            break
        rounds.append([plain_generate(model, g[turn % len(g)]) for g in bench.requests.values()])
    return np.array(rounds)


def main(path: str, wall_seconds: float) -> None:
    end = psutil.Process().create_time() + wall_seconds
    experiment = load_one(path, parse_assignments(['arms=["adapter"]']))
    with set_up(experiment, lambda event: None) as bench:
        for arm, group in itertools.product(bench.arms, bench.requests.values()):
            plain_generate(arm.model, group[0])
        base = time_rounds(bench, bench.arms[0].model, (time.time() + end) / 2)
        adapter = time_rounds(bench, bench.arms[1].model, end)
    ratio = float((adapter.mean(axis=0) / base.mean(axis=0)).mean())
    # The textbook interval, which takes rounds to be independent.
    variance = sum((t / t.mean(axis=0)).mean(axis=1).var(ddof=1) / len(t) for t in (base, adapter))
    half = 100 * ratio * float(stdtrit(len(base) + len(adapter) - 2, 0.975) * variance**0.5)
    overhead = 100 * (ratio - 1)
    timed = float(base.sum() + adapter.sum())
    interval = [overhead - half, overhead + half]
    print(json.dumps({"overhead": overhead, "interval": interval, "timed_s": timed}))


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
