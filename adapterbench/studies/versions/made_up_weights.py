"""Makes up weights for an untrained adapter.

Most adapters start as the identity, where any code would give the same output.
"""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from adapterbench.experiment.weight_files import WEIGHT_FILES
from adapterbench.studies.versions.widening import can_widen, is_coarse, widened
from adapterbench.worker.arms import Arm
from adapterbench.worker.passes.gaps import Gap
from adapterbench.worker.tensors import storage_of
from adapterbench.worker.workloads.interface import Workload

# Methods differ a thousandfold in how far noise moves their output. Too little would hide a change
# in the rounding, and too much would blow the rounding up into a change.
_NOISES = (0.002, 0.01, 0.05, 0.25, 1.0)
_CLEAR_EFFECT = 0.02


def save_made_up_weights(arm: Arm, workload: Workload, example: Any, folder: Path) -> Path:
    """Saves the adapter's own weights plus noise, and returns the file.

    It takes the least noise that clearly moves the adapter's output.
    """
    widens = is_coarse(workload) and can_widen(workload)

    def predict(model: Any) -> Tensor:
        torch.manual_seed(workload.experiment.settings.seed)
        return workload.predict((widened(model) if widens else model).eval(), example)

    fresh = predict(arm.copy().model)
    chosen = None
    for noise in _NOISES:
        model = workload.derive(arm.model, partial(_add_noise, workload, noise))
        gap = Gap(workload)
        gap.add(predict(model), fresh)
        finite = gap.difference().unchanged is not None
        if finite or chosen is None:
            chosen = model
        if not finite or gap.furthest >= _CLEAR_EFFECT:
            break
    assert chosen
    chosen.save_pretrained(str(folder), save_embedding_layers=False)
    return folder / WEIGHT_FILES[0]


def _add_noise(workload: Workload, size: float, model: Any) -> Any:
    """Adds seeded noise to the trainable weights or, with none, to those that the base lacks."""
    generator = torch.Generator().manual_seed(workload.experiment.settings.seed)
    shared = set(map(storage_of, workload.model.parameters()))
    parameters = [p for p in model.parameters() if p.is_floating_point()]
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    targets = trainable or [p for p in parameters if storage_of(p) not in shared]
    for parameter in targets:
        parameter.data += size * torch.randn(parameter.shape, generator=generator).to(parameter)
    return model
