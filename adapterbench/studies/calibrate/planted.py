"""Controls with a cost of known size, to check that the measurement finds it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from adapterbench.studies.calibrate.recovery import Costs
from adapterbench.worker.arms import Arm
from adapterbench.worker.timing.in_process import InProcess
from adapterbench.worker.timing.turns import Request, StepCallbacks


def plant(control: Arm, costs: Costs, timer: InProcess) -> Arm:
    """Returns an arm that runs as `control` does, and spends `costs` on top."""

    def run(model: Any, request: Request, callbacks: StepCallbacks) -> Any:
        return control.run(model, request, _Delayed(callbacks, costs[request.category], timer))

    return replace(control, run=run)


@dataclass
class _Delayed(StepCallbacks):
    """Spins for a step's planted cost before it reports the end of that step."""

    inner: StepCallbacks
    costs: Mapping[int, float]
    timer: InProcess
    step: int = 0

    def end_slice(self) -> None:
        self.inner.end_slice()

    def end_step(self, phase: str) -> None:
        if cost := self.costs.get(self.step):
            # The cost must not hide behind queued work. It spins because a sleep would overshoot.
            self.timer.device.synchronize()
            until = self.timer.clock() + cost
            while self.timer.clock() < until:
                pass
        self.step += 1
        self.inner.end_step(phase)
