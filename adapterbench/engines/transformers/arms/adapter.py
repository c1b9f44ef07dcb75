"""Puts an adapter on the base, and loads its weights if it has any."""

import tempfile
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from adapterbench.engines.transformers.arms import methods
from adapterbench.engines.transformers.arms.base import Base
from adapterbench.engines.transformers.arms.in_memory import adopt
from adapterbench.engines.transformers.arms.peft_config import build_config, recorded
from adapterbench.engines.transformers.arms.refusals import is_pefts_fault, refusal
from adapterbench.engines.transformers.arms.sharing import checksum
from adapterbench.engines.transformers.arms.vocabulary import fit_vocabulary
from adapterbench.engines.transformers.arms.weights import load_weights
from adapterbench.engines.transformers.tensors import count_parameters, dtypes, size_in_bytes
from adapterbench.experiment.arms import ArmSpec
from adapterbench.files import MIB, digest
from adapterbench.schema.events import Note, Report
from adapterbench.schema.generation import AdapterInfo


@dataclass(frozen=True)
class Adapted:
    """A model with an adapter on it, and what is known of that adapter."""

    model: nn.Module
    info: AdapterInfo
    tensors: list[Tensor]
    """What the adapter adds to the base, as opposed to base weights that it rewrote."""
    trainable: frozenset[str]
    """The names of the parameters that PEFT would train."""
    arm: ArmSpec


def inject(
    model: Any,
    base: Base,
    arm: ArmSpec,
    report: Report,
    around: AbstractContextManager[object] | None = None,
) -> Any:
    """Puts a fresh adapter on a copy of the base. `around` encloses PEFT's own work alone."""
    from peft import get_peft_model

    spec = arm.adapter
    assert spec
    torch.manual_seed(base.experiment.settings.seed)
    try:
        with methods.supplied(spec, base, model) as extras:
            config = build_config(spec, extras, model, base, report)
            with around or nullcontext():
                return get_peft_model(
                    model, config, autocast_adapter_dtype=arm.autocast_adapter_dtype
                )
    except Exception as error:
        if not is_pefts_fault(error):
            raise
        raise refusal(spec, base, "build", error) from error


def attach_adapter(base: Base, arm: ArmSpec, report: Report) -> Adapted:
    """Returns a copy of the base with the arm's adapter on it, be it fresh, saved or in memory."""
    assert arm.adapter
    spec = arm.adapter
    if spec.in_memory is not None:
        model, inherited = adopt(spec.in_memory, base.model)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            spec = base.in_pefts_format(spec, Path(scratch), report)
            model, inherited = _build(base, replace(arm, adapter=spec), report)
    if caveat := methods.caveat(model):
        report(Note(caveat))
    return _describe(model, inherited, replace(arm, adapter=spec), base)


def _build(base: Base, arm: ArmSpec, report: Report) -> tuple[Any, list[Tensor]]:
    """Returns the adapted model, and the tensors that it has from the base."""
    spec = arm.adapter
    seed = base.experiment.settings.seed
    assert spec
    saved = base.saved.of(spec)
    inherited: list[Tensor] = []

    def attach(copy: Any) -> Any:
        # Where adapters differ in their vocabulary, the shared base keeps its own.
        if base.has_vocabulary:
            resize_note = fit_vocabulary(copy, [saved], seed)
            if resize_note:
                report(Note(f"{arm.name}: {resize_note}"))
        inherited.extend([*copy.parameters(), *copy.buffers()])
        model = inject(copy, base, arm, report)
        if saved:
            load_weights(model, spec, arm.autocast_adapter_dtype)
        return model

    return base.derive(base.model, attach), inherited


def _describe(model: Any, inherited: list[Tensor], arm: ArmSpec, base: Base) -> Adapted:
    """Works out which tensors the adapter added to the base, and counts and records them."""
    from peft.tuners.adaption_prompt import AdaptedAttention
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    spec = arm.adapter
    assert spec
    inherited_ids = {id(tensor) for tensor in inherited}
    base_names = {
        name
        for name, _ in [
            *base.model.named_parameters(remove_duplicate=False),
            *base.model.named_buffers(),
        ]
    }

    def is_rewritten(name: str) -> bool:
        """Returns whether this is one of the base's own weights, inside an adapter layer.

        One adapter layer can be the `base_layer` of another, so that word alone says nothing.
        """
        plain = name.replace(".base_layer", "")
        return plain != name and plain.removeprefix("base_model.model.") in base_names

    def added(named: Any) -> list[Tensor]:
        new = ((name, tensor) for name, tensor in named if id(tensor) not in inherited_ids)
        return [tensor for name, tensor in new if not is_rewritten(name)]

    parameters = added(model.named_parameters())
    tensors = [*parameters, *added(model.named_buffers())]
    trainable = [p for p in model.parameters() if p.requires_grad] or parameters
    model.active_peft_config.inference_mode = True
    info = AdapterInfo(
        weights="trained" if spec.trained else "fresh",
        revision=spec.revision,
        trainable_params=count_parameters(trainable),
        added_params=count_parameters(parameters),
        size_mb=round(size_in_bytes(tensors) / MIB, 4),
        size_bytes=size_in_bytes(tensors),
        checksum=digest(checksum(parameters)) if base.device.has_values else None,
        dtypes=dtypes(parameters),
        modules=[
            name
            for name, module in model.get_base_model().named_modules()
            if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper | AdaptedAttention)
        ],
        peft_config=recorded(model.active_peft_config, spec, base.name),
    )
    trainable_names = frozenset(name for name, p in model.named_parameters() if p.requires_grad)
    return Adapted(model=model, info=info, tensors=tensors, trainable=trainable_names, arm=arm)
