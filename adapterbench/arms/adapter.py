"""Puts an adapter on the base, and loads its weights if it has any."""

from dataclasses import dataclass
from typing import Any

import torch
from peft import get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import load_peft_weights
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn

from adapterbench.arms.peft_config import build_config, recorded, refusal
from adapterbench.arms.sharing import derive
from adapterbench.errors import InputError, first_line
from adapterbench.events import Report
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.jsonfile import label
from adapterbench.tensors import count_parameters
from adapterbench.workloads.interface import Workload


@dataclass(frozen=True)
class Adapted:
    model: nn.Module
    config: dict[str, Any]
    trained: bool
    trainable_params: int
    parameters: list[Tensor]
    """What the adapter adds to the base, as opposed to base weights that it rewrote."""
    buffers: list[Tensor]
    modules: list[str]


def attach_adapter(workload: Workload, spec: AdapterSpec, report: Report) -> Adapted:
    experiment = workload.experiment
    config = build_config(spec, workload.model, workload.peft_task_type, experiment.model, report)
    inherited: list[Tensor] = []

    def attach(base: Any) -> Any:
        inherited.extend([*base.parameters(), *base.buffers()])
        torch.manual_seed(experiment.settings.seed)
        try:
            autocast = experiment.settings.autocast_adapter_dtype
            model = get_peft_model(base, config, autocast_adapter_dtype=autocast)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise refusal(spec, error) from error
        if spec.weights:
            _load_weights(model, spec)
        return model

    model = derive(workload.model, attach)
    old = {id(tensor) for tensor in inherited}

    def added(named: Any) -> list[Tensor]:
        return [t for name, t in named if id(t) not in old and ".base_layer." not in name]

    parameters = added(model.named_parameters())
    trainable = [p for p in model.parameters() if p.requires_grad] or parameters
    config.inference_mode = True
    return Adapted(
        model=model,
        config=recorded(config) | {"base_model_name_or_path": experiment.settings.model_id},
        trained=spec.weights is not None,
        trainable_params=count_parameters(trainable),
        parameters=parameters,
        buffers=added(model.named_buffers()),
        modules=[
            name
            for name, module in model.get_base_model().named_modules()
            if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)
        ],
    )


def _load_weights(model: Any, spec: AdapterSpec) -> None:
    assert spec.weights
    file, folder = label(spec.weights), str(spec.weights.parent)
    try:
        # PEFT unpickles a .bin with weights_only, so it cannot run code.
        count = len(load_peft_weights(folder, device="cpu"))
    except Exception as error:
        raise InputError(
            f"{file}: not a file of plain tensors ({type(error).__name__}). Save the adapter "
            "again, or fetch it with `git lfs pull` if this is a pointer."
        ) from error
    if not count:
        raise InputError(f"{file}: holds no tensors. Save the adapter again, or remove the file.")
    try:
        outcome = model.load_adapter(folder, "default", is_trainable=True, torch_device="cpu")
    except (RuntimeError, KeyError, ValueError) as error:
        raise InputError(
            f"{file}: does not fit this base and config: {first_line(error)} Set model_id to the "
            "model that it was trained on."
        ) from error
    for keys, problem in (
        (outcome.unexpected_keys, "of its tensors load into nothing"),
        (outcome.missing_keys, "of the adapter's tensors are missing"),
    ):
        if keys:
            raise InputError(
                f"{file}: {len(keys)} {problem}, such as {keys[0]}. Use the config and the base "
                "that it was saved with."
            )
