"""The models under comparison, built from one loaded base. A new arm is one function here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from adapterbench.arms.adapter import Adapted, attach_adapter
from adapterbench.arms.sharing import derive, shared_copy
from adapterbench.errors import first_line
from adapterbench.events import Report, Skipped
from adapterbench.stats.samples import BASE
from adapterbench.workloads.interface import Marks, Request, Workload


@dataclass(frozen=True)
class Arm:
    name: str
    model: nn.Module
    run: Callable[[nn.Module, Request, Marks], Any]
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
    if not hasattr(model, "merge_and_unload"):
        raise Unavailable(f"{method} has no weight update to merge into the base")
    try:
        folded: nn.Module = derive(model, lambda copy: copy.merge_and_unload())
    except torch.OutOfMemoryError:
        raise
    except (NotImplementedError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise Unavailable(f"PEFT cannot merge this {method}: {first_line(error)}") from error
    return folded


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
            arms.append(Arm(name, model, parts.workload.run))
    return arms
