"""Loads more and more copies of the adapter, each with weights of its own, and weighs them."""

from collections.abc import Iterator
from typing import Any

import torch

from adapterbench.commands.serving.events import Loaded, arm_with
from adapterbench.engines.transformers.arms import Arm
from adapterbench.engines.transformers.arms.refusals import why_not
from adapterbench.engines.transformers.arms.sharing import derive, shared_copy
from adapterbench.engines.transformers.passes.bench import Bench
from adapterbench.engines.transformers.passes.highwater import read_at_rest
from adapterbench.engines.transformers.passes.untimed import admit, skipping
from adapterbench.engines.transformers.tensors import (
    address,
    named_tensors,
    size_in_bytes,
    tensors_of,
)
from adapterbench.schema.events import Progress, Report, Skipped

FIRST = "default"
"""The name of the experiment's own adapter, which is PEFT's name for a model's first."""
# The standard deviation of the noise that makes each copy's weights its own.
_NOISE_SD = 0.02


def adapter_name(index: int) -> str:
    """Returns the name of the adapter with this index.

    No name is part of another, since PEFT finds an adapter's tensors by a part of their names.
    """
    return f"copy{index:04}" if index else FIRST


class AdapterPool:
    """Builds a model for each of `adapter_counts`, with that many adapters loaded."""

    def __init__(self, bench: Bench, folder: str, report: Report) -> None:
        adapted = bench.subject.adapted
        assert adapted
        self._bench = bench
        self._report = report
        self.folder = folder
        self._first: Any = adapted.model
        self._method = adapted.info.peft_config["peft_type"]
        self.cannot_load = self._try_loading()
        """Why no second adapter can be loaded, or None if one can."""
        self.models: dict[int, Any] = {}
        """The models, by the number of adapters that each has loaded."""
        counts = bench.experiment.settings.adapter_counts
        if 1 in counts:
            self.models[1] = self._first
            report(Loaded(adapters=1, tensors=adapted.info.size_bytes))
        self.arms = list(self._grow([count for count in counts if count > 1]))

    def load(self, model: Any, name: str) -> Any:
        model.load_adapter(
            self.folder,
            name,
            torch_device=self._bench.device.first(),
            autocast_adapter_dtype=self._bench.subject.spec.autocast_adapter_dtype,
        )
        return model

    def _try_loading(self) -> str | None:
        """Saves the adapter and loads it as a second one. Returns the reason if that fails."""
        self._report(Progress("load_adapters"))
        try:
            shared_copy(self._first).save_pretrained(self.folder, save_embedding_layers=False)
            after = named_tensors(derive(self._first, lambda m: self.load(m, adapter_name(1))))
        except Exception as error:
            return f"PEFT cannot load a second {self._method} adapter: {why_not(error)}"
        for name, tensor in named_tensors(self._first).items():
            now = after.get(name, tensor)
            if address(now) != address(tensor) and not torch.equal(now, tensor):
                return (
                    "loading this adapter rewrites weights that all adapters would share. "
                    "If it is a LoRA, convert it to a plain one"
                )
        return None

    def _grow(self, counts: list[int]) -> Iterator[Arm]:
        """Loads adapters up to each count in turn, reports their memory, and yields an arm."""
        model = shared_copy(self._first)
        loaded = 1
        ram = 0
        allocated = 0
        device = self._bench.device
        size_with_one = size_in_bytes(tensors_of(self._first))
        reason = self.cannot_load
        workload = self._bench.workload
        specs = {spec.name: spec for spec in workload.experiment.arms}
        for count in counts:
            before = read_at_rest(device)
            try:
                while not reason and loaded < count:
                    self._report(Progress("load_adapters"))
                    self._add(model, loaded)
                    loaded += 1
            except Exception as error:
                reason = f"PEFT cannot load {loaded + 1} {self._method} adapters: {why_not(error)}"
            if reason:
                self._report(Skipped(arm_with(count), reason))
                continue
            after = read_at_rest(device)
            ram += after.ram - before.ram
            allocated += (after.allocated or 0) - (before.allocated or 0)
            tensors = size_in_bytes(tensors_of(model)) - size_with_one
            added = count - 1
            self._report(
                Loaded(
                    adapters=count,
                    tensors=tensors / added,
                    ram=ram / added,
                    accelerator=allocated / added,
                )
            )
            spec = specs[arm_with(count)]
            with skipping(spec, self._report):
                arm = admit(Arm(spec, shared_copy(model), workload.run), workload, self._report)
                self.models[count] = arm.model
                yield arm

    def _add(self, model: Any, index: int) -> None:
        """Loads one more copy of the adapter, and adds noise to its weights.

        Equal adapters would hide a batch that gave a row to the wrong one.
        """
        known = {address(parameter) for parameter in model.parameters()}
        self.load(model, adapter_name(index))
        noise = torch.Generator().manual_seed(index)
        for parameter in model.parameters():
            if address(parameter) not in known and parameter.is_floating_point():
                change = _NOISE_SD * torch.randn(parameter.shape, generator=noise)
                parameter.data += change.to(parameter)
