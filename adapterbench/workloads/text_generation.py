"""A causal language model continues prompts: one prefill step, then a decode step per token."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from statistics import median_low
from typing import Any

import torch
from torch import nn
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    StoppingCriteria,
    StoppingCriteriaList,
)

from adapterbench.devices import Device
from adapterbench.events import Note, Prompts, Report
from adapterbench.experiment import Experiment
from adapterbench.results.format import Prompt
from adapterbench.workloads.interface import Marks, Request, Requests, Workload
from adapterbench.workloads.pretrained import Checkpoint
from adapterbench.workloads.slices import Cuts, Slicer, plan_cuts


@dataclass(frozen=True)
class _Call:
    input_ids: torch.Tensor
    params: dict[str, Any]
    prefill_cuts: Cuts
    decode_cuts: Cuts


class TextGeneration(Workload):
    peft_task_type = "CAUSAL_LM"

    def __init__(self, experiment: Experiment, device: Device) -> None:
        super().__init__(experiment, device)
        self._checkpoint = Checkpoint(experiment)
        self.revision = self._checkpoint.revision
        self.model = self.load_model(experiment.settings.quantized)
        self._tokenizer = self._checkpoint.load(AutoTokenizer)

    def load_model(self, quantized: bool) -> nn.Module:
        model: nn.Module = self._checkpoint.load_model(AutoModelForCausalLM, self.device, quantized)
        # The checkpoint's own wishes (sampling, no cache, an end-of-text token) would let the arms
        # do unequal work.
        model.generation_config = GenerationConfig()  # type: ignore[assignment]
        return model

    def prepare(self, models: Sequence[nn.Module], report: Report) -> Requests:
        settings = self.experiment.settings
        sliced = self.device.kind == "cpu" and settings.pairing == "step"
        decode_cuts = plan_cuts(models, tokens=1) if sliced else Cuts()
        where = next(self.model.parameters()).device
        requests: Requests = {}
        described: dict[str, list[Prompt]] = {}
        for category, texts in self.experiment.prompts.items():
            params = settings.generation_params(category)
            room = self._room(models, category, params["max_new_tokens"])
            encoded = [self._encode(text, room) for text in texts]
            described[category] = [prompt for _, prompt in encoded]
            if cut := sum(prompt.cut_from_tokens is not None for _, prompt in encoded):
                report(
                    Note(
                        f'{cut} of {len(texts)} "{category}" prompts were cut to {room} tokens, to '
                        "fit the context with the output and any virtual tokens."
                    )
                )
            typical = median_low(len(ids) for ids, _ in encoded)
            prefill_cuts = plan_cuts(models, typical) if sliced else Cuts()
            requests[category] = [
                Request(
                    category,
                    index,
                    size=len(ids),
                    payload=_Call(
                        torch.tensor([ids], device=where), params, prefill_cuts, decode_cuts
                    ),
                )
                for index, (ids, _) in enumerate(encoded)
            ]
        report(Prompts(described))
        return requests

    def run(self, model: Any, request: Request, marks: Marks) -> Any:
        call: _Call = request.payload
        with closing(Slicer(model, marks.end_slice)) as slicer:
            slicer.begin_step(call.prefill_cuts)
            return model.generate(
                input_ids=call.input_ids,
                attention_mask=torch.ones_like(call.input_ids),
                stopping_criteria=StoppingCriteriaList([_MarkTokens(call, marks, slicer)]),
                **call.params,
            )

    def render(self, request: Request, output: Any) -> str:
        return str(self._tokenizer.decode(output[0, request.size :]))

    def _room(self, models: Sequence[Any], category: str, new_tokens: int) -> int | None:
        """How many prompt tokens fit, or None for a model with no limit."""
        context = getattr(models[0].config.get_text_config(), "max_position_embeddings", None)
        if not context or context < 0:
            return None
        configs = [getattr(model, "active_peft_config", None) for model in models]
        virtual = max(getattr(config, "num_virtual_tokens", None) or 0 for config in configs)
        if (room := int(context - virtual - new_tokens)) >= 1:
            return room
        problem = (
            f"{new_tokens} new and {virtual} virtual tokens leave no room for a prompt in the "
            f"model's context of {context}. Use fewer."
        )
        if self.experiment.adapter and virtual > new_tokens:
            raise self.experiment.adapter.error("num_virtual_tokens", problem)
        own = new_tokens != self.experiment.settings.max_new_tokens
        prefix = f"category_generation_params.{category}." if own else ""
        raise self.experiment.error(f"{prefix}max_new_tokens", problem)

    def _encode(self, text: str, room: int | None) -> tuple[list[int], Prompt]:
        ids = self._tokenizer(text)["input_ids"]
        if not ids:
            raise self._checkpoint.error(
                "has a tokenizer that gives no tokens for a prompt. Save its tokenizer with it."
            )
        kept = ids[:room]
        cut_from = len(ids) if len(kept) < len(ids) else None
        return kept, Prompt(prompt=text, prompt_tokens=len(kept), cut_from_tokens=cut_from)


class _MarkTokens(StoppingCriteria):
    """Never stops anything: it is the hook that `generate` calls once after each token."""

    def __init__(self, call: _Call, marks: Marks, slicer: Slicer) -> None:
        self._call, self._marks, self._slicer = call, marks, slicer
        self._tokens = 0
        self._go_on = torch.zeros(1, dtype=torch.bool, device=call.input_ids.device)

    def __call__(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        self._tokens += 1
        # Where transformers defers its stop check, it runs one step too many and drops it.
        if self._tokens <= self._call.params["max_new_tokens"]:
            self._slicer.begin_step(self._call.decode_cuts)
            self._marks.end_step("prefill" if self._tokens == 1 else "decode")
        return self._go_on
