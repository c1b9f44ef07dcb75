"""The models under comparison, built from one loaded base. A new arm is one function here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from adapterbench.errors import first_line, is_out_of_memory
from adapterbench.schema.messages import Report, SizeMeasured, Skipped
from adapterbench.stats.samples import BASE
from adapterbench.worker.arms import methods
from adapterbench.worker.arms.adapter import Adapted, attach_adapter
from adapterbench.worker.arms.refusals import refusal
from adapterbench.worker.arms.sharing import derive, shared_copy
from adapterbench.worker.tensors import size_in_bytes, tensors_of
from adapterbench.worker.workloads.interface import Request, StepCallbacks, Workload

RunFunction = Callable[[nn.Module, Request, StepCallbacks], Any]


@dataclass(frozen=True)
class Arm:
    name: str
    model: nn.Module
    run: RunFunction
    """Takes `model`, or a copy of it."""


class Unavailable(Exception):
    """This experiment cannot have this arm, for the reason given."""


class Parts:
    """What arms are made from. The adapter is attached once, and only if an arm needs it."""

    def __init__(self, workload: Workload, report: Report) -> None:
        self.workload, self._report = workload, report

    @cached_property
    def adapted(self) -> Adapted:
        if (spec := self.workload.experiment.adapter) is None:
            raise Unavailable("there is no adapter")
        return attach_adapter(self.workload, spec, self._report)


def base(parts: Parts) -> nn.Module:
    return shared_copy(parts.workload.model)


def adapter(parts: Parts) -> nn.Module:
    return parts.adapted.model


def merged(parts: Parts) -> nn.Module:
    method, model = parts.adapted.config["peft_type"], parts.adapted.model
    if not methods.can_merge(model):
        raise Unavailable(f"{method} has no weight update to merge into the base")
    try:
        folded: nn.Module = derive(model, lambda copy: copy.merge_and_unload())
        if parts.workload.experiment.settings.quantized:
            _try_quantized_layers(shared_copy(folded).eval())
    except (ValueError, TypeError, AttributeError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        why = f": {first_line(error)}" if str(error) else ""
        raise Unavailable(f"PEFT cannot merge this {method}{why}") from error
    return folded


@torch.no_grad()
def _try_quantized_layers(model: Any) -> None:
    """Some methods merge without complaint, into weights that no longer fit their scales."""
    for layer in model.modules():
        if type(layer).__module__.startswith("bitsandbytes") and hasattr(layer, "in_features"):
            layer(torch.ones(1, layer.in_features, dtype=model.dtype, device=layer.weight.device))


def unquantized(parts: Parts) -> nn.Module:
    return shared_copy(parts.workload.load_model(quantized=False))


BUILDERS: dict[str, Callable[[Parts], nn.Module]] = {
    BASE: base,
    "adapter": adapter,
    "merged": merged,
    "control": base,
    "unquantized": unquantized,
}


def build_arms(parts: Parts, names: Sequence[str], report: Report) -> list[Arm]:
    """The base first, then each of `names` that is available."""
    arms = []
    for name in [BASE, *names]:
        try:
            model = BUILDERS[name](parts)
        except Unavailable as reason:
            report(Skipped(name, str(reason)))
        else:
            # PEFT leaves modules in training mode, where dropout would be timed. And torch picks
            # some kernels by whether a weight wants a gradient, even where none is recorded.
            model.eval().requires_grad_(False)
            workload = parts.workload
            arms.append(
                Arm(name, model, _explained(workload) if name == "adapter" else workload.run)
            )
            report(SizeMeasured(name, size_in_bytes(tensors_of(model))))
    return arms


def _explained(workload: Workload) -> RunFunction:
    """The base runs first. If the adapter then fails at its first try, the method is at fault."""
    has_run = False

    def run(model: nn.Module, request: Request, callbacks: StepCallbacks) -> Any:
        nonlocal has_run
        try:
            output = workload.run(model, request, callbacks)
        except Exception as error:
            spec = workload.experiment.adapter
            if has_run or spec is None or is_out_of_memory(error):
                raise
            raise refusal(spec, workload, "generate with", error) from error
        has_run = True
        return output

    return run
