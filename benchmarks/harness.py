"""What the harness adds to a decode step of the default model.

The step itself is too noisy to show a fraction of a percent. So this takes the time spent outside
the model's blocks and head, where all of the harness runs, with the harness and without it.
"""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

from adapterbench.engines.transformers.passes.bench import set_up
from adapterbench.experiment.loading import load_one
from adapterbench.settings.layers import parse_assignments
from benchmarks.common import DEFAULT_EXPERIMENT, plain_generate

REPEATS = 12


def main() -> None:
    experiment = load_one(DEFAULT_EXPERIMENT, parse_assignments(['arms=["control"]']))
    spans: list[tuple[float, float]] = []

    def recorded(forward: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            started = time.perf_counter()
            output = forward(*args, **kwargs)
            spans.append((started, time.perf_counter()))
            return output

        return call

    with set_up(experiment, lambda event: None) as bench:
        arm = bench.arms[0]
        model: Any = arm.model
        parts = [*model.model.layers, model.lm_head]
        for part in parts:
            part.forward = recorded(part.forward)
        request = bench.requests["short"][0]
        ways: dict[str, Callable[[], object]] = {
            "plain": lambda: plain_generate(model, request),
            "harness": lambda: bench.scheduler.run({"base": bench.timer.start(arm.job(request))}),
        }
        outside: dict[str, list[float]] = {way: [] for way in ways}
        steps = []
        for way, generate in list(ways.items()) * REPEATS:
            spans.clear()
            generate()
            for first in range(len(parts), len(spans), len(parts)):
                blocks = spans[first : first + len(parts)]
                steps.append(blocks[-1][1] - spans[first - 1][1])
                outside[way].append(steps[-1] - sum(end - start for start, end in blocks))
    added = median(outside["harness"]) - median(outside["plain"])
    step = median(steps)
    print(f"Adds {added * 1e3:.2f} ms to a step of {step * 1e3:.1f} ms: {added / step:.2%}")


if __name__ == "__main__":
    main()
