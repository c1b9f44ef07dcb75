"""Puts an adapter on the base, and loads its weights if it has any."""

from dataclasses import dataclass
from typing import Any

import torch
from peft import get_peft_model
from peft.tuners.adaption_prompt import AdaptedAttention
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn

from adapterbench.errors import InputError, is_out_of_memory
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.schema.messages import Report
from adapterbench.worker.arms import methods
from adapterbench.worker.arms.peft_config import build_config, recorded
from adapterbench.worker.arms.refusals import refusal
from adapterbench.worker.arms.sharing import derive, shared_copy
from adapterbench.worker.arms.weights import load_weights
from adapterbench.worker.tensors import count_parameters
from adapterbench.worker.workloads.interface import Workload


@dataclass(frozen=True)
class Adapted:
    model: nn.Module
    config: dict[str, Any]
    trained: bool
    revision: str | None
    trainable_params: int
    parameters: list[Tensor]
    """What the adapter adds to the base, as opposed to base weights that it rewrote."""
    buffers: list[Tensor]
    modules: list[str]


def attach_adapter(workload: Workload, spec: AdapterSpec, report: Report) -> Adapted:
    experiment = workload.experiment
    autocast = experiment.settings.autocast_adapter_dtype
    inherited: list[Tensor] = []

    def attach(base: Any) -> Any:
        inherited.extend([*base.parameters(), *base.buffers()])
        torch.manual_seed(experiment.settings.seed)
        try:
            with methods.supplied(spec, base, workload.encode, shared_copy) as extras:
                config = build_config(spec, extras, workload, report)
                model = get_peft_model(base, config, autocast_adapter_dtype=autocast)
        except Exception as error:
            if isinstance(error, InputError) or is_out_of_memory(error):
                raise
            raise refusal(spec, workload, "build", error) from error
        if spec.weights_at_hand:
            load_weights(model, spec, autocast)
        return model

    model = derive(workload.model, attach)
    config = model.active_peft_config
    old = {id(tensor) for tensor in inherited}

    def added(named: Any) -> list[Tensor]:
        return [t for name, t in named if id(t) not in old and ".base_layer." not in name]

    parameters = added(model.named_parameters())
    trainable = [p for p in model.parameters() if p.requires_grad] or parameters
    config.inference_mode = True
    return Adapted(
        model=model,
        config=recorded(config, spec, workload.name),
        trained=spec.weights is not None,
        revision=spec.revision,
        trainable_params=count_parameters(trainable),
        parameters=parameters,
        buffers=added(model.named_buffers()),
        modules=[
            name
            for name, module in model.get_base_model().named_modules()
            if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper | AdaptedAttention)
        ],
    )
