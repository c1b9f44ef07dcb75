"""Builds the arms, which are the models under comparison, from one loaded base.

Start at `ArmBuilder.build`. `adapter.py` puts an adapter on the base, and `transforms.py` lists the
functions that make its other forms (ways to deploy it, such as merged or in 4 bits). All arms share
the base's weights, through `sharing.py`.

No other folder imports PEFT. These files do so inside their functions, since several versions of it
may be loaded, and an import gives the one that is active at that time (see `peft_copies.py`).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from adapterbench.engines.transformers.arms.adapter import Adapted, attach_adapter
from adapterbench.engines.transformers.arms.base import Base
from adapterbench.engines.transformers.arms.peft_copies import activate_peft
from adapterbench.engines.transformers.arms.refusals import is_pefts_fault, refusal
from adapterbench.engines.transformers.arms.sharing import shared_copy
from adapterbench.engines.transformers.arms.transforms import TRANSFORMS
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.arms import ArmSpec
from adapterbench.schema.events import AdapterBuilt, Event, Note, Report
from adapterbench.worker.timing.in_process import Job
from adapterbench.worker.timing.turns import Request, StepCallbacks

RunFunction = Callable[[nn.Module, Request, StepCallbacks], Any]


@dataclass(frozen=True)
class Arm:
    """A model under comparison, and the function that runs it."""

    spec: ArmSpec
    model: nn.Module
    run: RunFunction
    """Runs a request on `model`, or on a copy of it."""
    adapted: Adapted | None = None
    """It is set only for an adapter as it was loaded, and not for another form of it."""

    @property
    def name(self) -> str:
        return self.spec.name

    def activate(self) -> None:
        """Switches to the copy of PEFT that this arm was built with."""
        activate_peft(self.spec.peft)

    def copy(self) -> "Arm":
        """Returns the arm with new modules over the same weights."""
        self.activate()
        return replace(self, model=shared_copy(self.model))

    def job(self, request: Request) -> Job:
        def job(callbacks: StepCallbacks) -> Any:
            self.activate()
            return self.run(self.model, request, callbacks)

        return job


class ArmBuilder:
    """Builds arms, and attaches each adapter once, however many arms are made of it."""

    def __init__(self, base: Base, run: RunFunction, report: Report) -> None:
        self._base = base
        self._run = run
        self._report = report
        self._attached: dict[int, Adapted] = {}

    def attach(self, spec: ArmSpec) -> Adapted:
        def report(event: Event) -> None:
            if isinstance(event, Note):
                event = Note(event.text, member=spec.member)
            self._report(event)

        key = id(spec.adapter)
        if key not in self._attached:
            self._attached[key] = attach_adapter(self._base, spec, report)
            self._report(AdapterBuilt(spec.name, self._attached[key].info))
        return self._attached[key]

    def build(self, spec: ArmSpec) -> Arm:
        base = self._base
        if spec.adapter is None:
            model = base.load_model(quantized=False) if spec.transform else base.model
            return Arm(spec, shared_copy(model), self._run)
        adapted = self.attach(spec)
        if spec.transform:
            transform = TRANSFORMS[spec.transform]
            return Arm(spec, transform(adapted, base, *spec.arguments), self._run)
        if spec.form_of:
            return Arm(spec, shared_copy(adapted.model), self._run)
        return Arm(spec, adapted.model, _blaming(spec.adapter, base, self._run), adapted)


def _blaming(adapter: AdapterSpec, base: Base, run: RunFunction) -> RunFunction:
    """Wraps `run` so that a failure inside PEFT at the first try is reported as a refusal.

    The base runs first. So if the adapter then fails at its first try, the method is at fault.
    """
    has_run = False

    def blaming_run(model: nn.Module, request: Request, callbacks: StepCallbacks) -> Any:
        nonlocal has_run
        try:
            output = run(model, request, callbacks)
        except Exception as error:
            if has_run or not is_pefts_fault(error):
                raise
            raise refusal(adapter, base, "generate with", error) from error
        has_run = True
        return output

    return blaming_run
