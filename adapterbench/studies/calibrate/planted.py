"""Controls with a cost of known size, to check that the measurement finds it."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from adapterbench.worker.arms import Arm
from adapterbench.worker.workloads.interface import Request, StepCallbacks


def plant(
    control: Arm,
    costs: Mapping[str, Mapping[int, float]],
    clock: Callable[[], float] = time.perf_counter,
) -> Arm:
    """`costs` holds seconds, by category and then by step."""

    def run(model: Any, request: Request, callbacks: StepCallbacks) -> Any:
        return control.run(model, request, _Delayed(callbacks, costs[request.category], clock))

    return replace(control, run=run)


class _Delayed(StepCallbacks):
    def __init__(
        self, callbacks: StepCallbacks, costs: Mapping[int, float], clock: Callable[[], float]
    ):
        self._callbacks, self._costs, self._clock = callbacks, costs, clock
        self._step = 0

    def end_slice(self) -> None:
        self._callbacks.end_slice()

    def end_step(self, phase: str) -> None:
        if cost := self._costs.get(self._step):
            self._callbacks.settle()
            # Spinning is exact to a microsecond, where sleeping overshoots.
            until = self._clock() + cost
            while self._clock() < until:
                pass
        self._step += 1
        self._callbacks.end_step(phase)
