"""An arm in training: a copy that owns the weights which it trains, and its optimizer."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from adapterbench.engines.transformers.arms import Arm, methods
from adapterbench.engines.transformers.arms.sharing import shared_copy, unshare
from adapterbench.engines.transformers.tensors import (
    size_in_bytes,
    storage_of,
    text_config,
    unwrapped,
)
from adapterbench.settings.config import BenchmarkConfig
from adapterbench.worker.timing.turns import StepCallbacks

FORWARD, BACKWARD, OPTIMIZER = "forward", "backward", "optimizer"
MakeOptimizer = Callable[..., torch.optim.Optimizer]


def _bitsandbytes_optimizer(name: str, *arguments: Any) -> Any:
    return getattr(import_module("bitsandbytes.optim"), name)(*arguments)


OPTIMIZERS: dict[str, MakeOptimizer] = {
    "adamw": torch.optim.AdamW,
    "adamw_fused": partial(torch.optim.AdamW, fused=True),
    "adamw_8bit": partial(_bitsandbytes_optimizer, "AdamW8bit"),
    "paged_adamw_8bit": partial(_bitsandbytes_optimizer, "PagedAdamW8bit"),
    "paged_adamw_32bit": partial(_bitsandbytes_optimizer, "PagedAdamW32bit"),
    "sgd": torch.optim.SGD,
    "adafactor": torch.optim.Adafactor,
}
# These are the usual learning rates. At higher ones the loss could fall to zero, which would fill
# the gradients with slow, denormal numbers.
_ADAPTER_RATE = 1e-4
_FULL_RATE = 1e-5
# The default scale overflows in the first steps, for which the optimizer is then skipped.
_LOSS_SCALE = 128.0


def trainable_copy(arm: Arm, settings: BenchmarkConfig) -> Any:
    """Returns a copy that is set up for training. It still shares all its memory with the arm."""
    from peft import prepare_model_for_kbit_training

    model: Any = shared_copy(arm.model).train()
    if getattr(model, "is_loaded_in_4bit", False) or getattr(model, "is_loaded_in_8bit", False):
        prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    for name, parameter in model.named_parameters():
        chosen = name in arm.adapted.trainable if arm.adapted else parameter.is_floating_point()
        parameter.requires_grad_(chosen)
    if arm.adapted:
        model.active_peft_config.inference_mode = False
    text_config(model).use_cache = False
    if settings.gradient_checkpointing:
        unwrapped(model).gradient_checkpointing_enable({"use_reentrant": False})
    return model


def owning_what_it_trains(model: nn.Module) -> nn.Module:
    """Gives a copy its own memory for the parameters that it trains, and for its buffers.

    Buffers are included, since a batch norm writes to its own.
    """
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    written = [*trained, *model.buffers()]
    return unshare(model, set(map(storage_of, written)))


class Trainee:
    """A model with its optimizer, which takes training steps and marks the end of each phase."""

    def __init__(
        self,
        model: Any,
        settings: BenchmarkConfig,
        scales_loss: bool = True,
        make_optimizer: MakeOptimizer | None = None,
    ) -> None:
        self.model = model
        self._steps = 0
        self.trainable = {n: p for n, p in model.named_parameters() if p.requires_grad}
        self._is_adapter = hasattr(model, "peft_config")
        rate = _ADAPTER_RATE if self._is_adapter else _FULL_RATE
        make_optimizer = make_optimizer or OPTIMIZERS[settings.optimizer]
        self.optimizer = make_optimizer(self.trainable.values(), rate)
        kind = next(model.parameters()).device.type
        dtype = getattr(torch, settings.autocast) if settings.autocast else None
        self._autocast = partial(torch.autocast, kind, dtype, enabled=bool(dtype))
        scaled = scales_loss and dtype == torch.float16
        self._scaler = torch.GradScaler(kind, _LOSS_SCALE, enabled=scaled)

    def backward(self, batches: Sequence[dict[str, Tensor]], callbacks: StepCallbacks) -> Tensor:
        """Accumulates the gradients, and returns the mean loss."""
        losses = []
        for batch in batches:
            # Autocast belongs to the thread, so it must be off when another arm gets its turn.
            with self._autocast():
                extras = methods.call_arguments(self.model, next(iter(batch.values())))
                loss = self.model(**batch, **extras).loss / len(batches)
            callbacks.end_step(FORWARD)
            self._scaler.scale(loss).backward()
            losses.append(loss.detach())
            callbacks.end_step(BACKWARD)
        return torch.stack(losses).sum()

    def step(self, batches: Sequence[dict[str, Tensor]], callbacks: StepCallbacks) -> Tensor:
        loss = self.backward(batches, callbacks)
        self._scaler.step(self.optimizer)
        self._scaler.update()
        self._steps += 1
        # AdaLoRA and AdaMSS move their rank budget after each step, by its gradients.
        if self._is_adapter and hasattr(type(self.model.base_model), "update_and_allocate"):
            self.model.base_model.update_and_allocate(self._steps)
        self.optimizer.zero_grad()
        callbacks.end_step(OPTIMIZER)
        return loss

    def gradients(self) -> dict[str, Tensor]:
        return {name: p.grad for name, p in self.trainable.items() if p.grad is not None}

    def optimizer_bytes(self) -> int:
        values = (value for state in self.optimizer.state.values() for value in state.values())
        return size_in_bytes(value for value in values if isinstance(value, Tensor))

    def checkpoint_bytes(self) -> int:
        """Returns the size of the tensors that `save_pretrained` would write."""
        from peft import get_peft_model_state_dict

        if not self._is_adapter:
            return size_in_bytes(self.model.state_dict().values())
        copy = shared_copy(self.model)
        # With a name, PEFT would ask the hub whether the vocabulary has changed.
        copy.active_peft_config.base_model_name_or_path = None
        saved = get_peft_model_state_dict(copy).values()
        return size_in_bytes(value for value in saved if isinstance(value, Tensor))
