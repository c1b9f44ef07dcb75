"""The reference of a check: the adapter on its base in plain PEFT, computing in float32."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from adapterbench.answers.questions import Question
from adapterbench.engines.transformers.arms.adapter import attach_adapter
from adapterbench.engines.transformers.arms.lora_pairs import rescaled
from adapterbench.engines.transformers.arms.precisions import bitsandbytes_bits, dequantized
from adapterbench.engines.transformers.arms.sharing import shared_copy
from adapterbench.engines.transformers.passes.gaps import InFloat32
from adapterbench.engines.transformers.tasks.answering import batches_by_length
from adapterbench.engines.transformers.tasks.text_generation import TextGeneration
from adapterbench.engines.transformers.tensors import count_parameters, unwrapped
from adapterbench.engines.verifying.in_torch import ask_in_torch, by_its_ids
from adapterbench.engines.verifying.probes import probes_for_generating
from adapterbench.engines.verifying.responses import Probe, Response
from adapterbench.engines.verifying.rounding import Precision, rounded_to
from adapterbench.experiment.arms import ArmSpec
from adapterbench.experiment.experiment import Experiment
from adapterbench.hub import local_folder
from adapterbench.stats.pairs import Array
from adapterbench.worker.devices import SHARE_FOR_WEIGHTS, Device, Meta

_TOKENS_OF_A_BATCH = 1024
_WEIGHT_PATTERNS = ("*.safetensors", "pytorch_model*.bin")


def for_reference(experiment: Experiment) -> Experiment:
    """Returns the experiment as the reference runs it: on the CPU, since a server has the card."""
    return experiment.changed(device="cpu", dtype="float32", torch_compile=False)


def why_base_is_not_at_hand(experiment: Experiment) -> str | None:
    """Returns why the reference would need a download or too much memory, or else None."""
    folder = local_folder(experiment.model, experiment.settings.revision)
    if not (folder and any(any(folder.glob(pattern)) for pattern in _WEIGHT_PATTERNS)):
        return "its base is not on this machine"
    skeleton = TextGeneration(for_reference(experiment), Meta()).model
    needed = count_parameters(skeleton.parameters()) * torch.float32.itemsize
    if needed > SHARE_FOR_WEIGHTS * Device().free_bytes():
        return "its base is too large for this machine's memory"
    return None


class Trained:
    """One adapter on a loaded base, and what it predicts where another model has generated."""

    def __init__(self, workload: TextGeneration, arm: ArmSpec) -> None:
        self._workload = workload
        self._adapter = arm.adapter
        self.base: Any = shared_copy(workload.model).eval()
        self.trained_bits = bitsandbytes_bits(self.base)
        """The bits of the base's weights, if the adapter was trained on a quantized base."""
        if self.trained_bits:
            workload = dequantized(workload)
            self.base = workload.model.eval()
        self.model: Any = attach_adapter(workload, arm, report=lambda event: None).model.eval()
        self.probes = probes_for_generating(self._workload, arm.adapter)
        self.shapes_its_answers = self._workload.shapes_its_answers(arm.adapter)

    def respond(self, probes: Sequence[Probe]) -> list[Response]:
        config = self._workload.generation_config_with(self._adapter, self.probes.ends)
        unwrapped(self.model).generation_config = self.model.generation_config = config
        return ask_in_torch(self.model, self.probes.tokenizer, by_its_ids, probes)

    @property
    def has_a_scale(self) -> bool:
        return bool(self._adapter and self._adapter.method == "LORA")

    def at_scale(self, scale: float, responses: Sequence[Response]) -> Array:
        """Returns `predict` for the adapter at this share of its trained strength."""
        with rescaled(self.model, scale):
            return self.predict(self.model, responses)

    @torch.no_grad()
    def predict(
        self, model: Any, responses: Sequence[Response], precision: Precision | None = None
    ) -> Array:
        """Returns the model's log-probability for each one that `listed_by` gives, in that order.

        The model reads each prompt with the response's own tokens, so a tipped tie changes nothing.
        """
        known = [response for response in responses if response.tokens]
        questions = [
            Question(row=0, text="", asked=r.probe.ids, prompt=r.probe.ids, answer=r.tokens)
            for r in known
        ]
        lengths = [len(question.prompt) + len(question.answer) for question in questions]
        exactly = nullcontext if self.base.dtype == torch.float32 else InFloat32
        values: dict[int, list[float]] = {}
        for places in batches_by_length(lengths, _TOKENS_OF_A_BATCH):
            with rounded_to(precision) if precision else exactly():
                logits = self._workload.answer_logits(model, [questions[n] for n in places])
            for place, rows in zip(places, logits, strict=True):
                values[place] = []
                for row, listed in zip(rows, known[place].predictions, strict=False):
                    values[place] += row.float().log_softmax(-1)[list(listed)].tolist()
        return np.array([value for place in sorted(values) for value in values[place]])
