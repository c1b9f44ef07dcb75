"""The tensors of many loaded adapters."""

from typing import Any

import torch

from adapterbench.errors import first_line
from adapterbench.worker.arms import Arm
from adapterbench.worker.arms.refusals import Unavailable
from adapterbench.worker.arms.sharing import shared_copy
from adapterbench.worker.tensors import address, named_tensors

_FIRST = "default"
_SECOND = "second_copy"


def further_adapter_bytes(arm: Arm) -> int:
    """Returns the bytes that a second copy of the adapter adds.

    That can be less than the first takes, since some methods share a part, as VeRA does its
    projections.
    """
    model: Any = shared_copy(arm.model)
    before = named_tensors(model)
    try:
        with torch.device("meta"):
            model.add_adapter(_SECOND, model.peft_config[_FIRST])
    except Exception as error:
        raise Unavailable(f"PEFT cannot load a second such adapter: {first_line(error)}") from None
    known = set(map(address, before.values()))
    added = {name: t for name, t in named_tensors(model).items() if address(t) not in known}
    # Loading would give each tensor the dtype of its counterpart in the first adapter.
    return sum(before.get(name.replace(_SECOND, _FIRST), t).nbytes for name, t in added.items())
