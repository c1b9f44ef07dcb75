"""Forms of the adapter that may be faster. A new remedy is one function here."""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from peft.helpers import DoraCaching
from peft.tuners.lora.dora import DoraLinearLayer
from torch import nn

from adapterbench.schema.explanation import BASE_DTYPE, COMPILED, DORA_CACHED
from adapterbench.schema.messages import Progress, Report
from adapterbench.worker.arms import Arm, Unavailable
from adapterbench.worker.arms.sharing import shared_copy
from adapterbench.worker.passes.bench import Bench
from adapterbench.worker.passes.compilation import compile_arms
from adapterbench.worker.passes.smoke_runs import adapter_arm, try_arm
from adapterbench.worker.tensors import address, tensors_of


def build_remedies(bench: Bench, report: Report) -> list[Arm]:
    """Beside merging, which is an arm of every run."""
    assert bench.adapted
    report(Progress("remedies"))
    builders: dict[str, Callable[[Bench], nn.Module]] = {BASE_DTYPE: _in_the_base_dtype}
    if bench.adapted.config.get("use_dora"):
        builders[DORA_CACHED] = _with_dora_caching
    builders[COMPILED] = partial(_compiled, report=report)
    return [
        arm
        for name, build in builders.items()
        for arm in try_arm(bench, name, partial(build, bench), report)
    ]


def _in_the_base_dtype(bench: Bench) -> nn.Module:
    assert bench.adapted
    dtype: Any = bench.workload.model.dtype
    own = (*bench.adapted.parameters, *bench.adapted.buffers)
    wider = {address(t) for t in own if t.is_floating_point() and t.dtype != dtype}
    if not wider:
        raise Unavailable("the adapter has the base's dtype already")
    model = shared_copy(adapter_arm(bench).model)
    for tensor in list(tensors_of(model)):
        if address(tensor) in wider:
            tensor.data = tensor.data.to(dtype)
    return model


def _with_dora_caching(bench: Bench) -> nn.Module:
    model = shared_copy(adapter_arm(bench).model)
    for module in model.modules():
        if isinstance(module, DoraLinearLayer):
            vars(module)["forward"] = MethodType(_cached_forward, module)
    return model


def _cached_forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
    # PEFT's switch is global, and the other arms must not see it on.
    with DoraCaching():
        return type(layer).forward(layer, *args, **kwargs)


def _compiled(bench: Bench, report: Report) -> nn.Module:
    experiment = bench.workload.experiment
    if not experiment.settings.torch_compile:
        raise Unavailable("it takes minutes, so it is tried only with --compile")
    arm = Arm(COMPILED, shared_copy(adapter_arm(bench).model), bench.workload.run)
    compile_arms([arm], bench.requests, experiment, report)
    return arm.model
