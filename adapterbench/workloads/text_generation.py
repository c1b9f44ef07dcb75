"""A causal language model continues prompts: one prefill step, then a decode step per token."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import zip_longest
from statistics import median_low
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    AutoModelForCausalLM,
    GenerationConfig,
    StoppingCriteria,
    StoppingCriteriaList,
)

from adapterbench import methods
from adapterbench.devices import Device
from adapterbench.events import Note, Prompts, Report
from adapterbench.experiment import Experiment
from adapterbench.results.format import Prompt
from adapterbench.tensors import unwrapped
from adapterbench.workloads.interface import Marks, Request, Requests, Workload
from adapterbench.workloads.pretrained import Checkpoint
from adapterbench.workloads.prompting import Encoded, Prompter
from adapterbench.workloads.slices import Cuts, Slicer, plan_cuts
from adapterbench.workloads.vocabulary import fit_vocabulary

QUALITY_TOKENS = 8192
# The default prompts are made for timing, and a default run should spend its time on that.
QUALITY_TOKENS_BY_DEFAULT = 200
# Each arm's logits for a passage are held at once.
LONGEST_PASSAGE = 1024


@dataclass(frozen=True)
class _Call:
    input_ids: Tensor
    attention_mask: Tensor
    params: dict[str, Any]
    prefill_cuts: Cuts
    decode_cuts: Cuts


class TextGeneration(Workload):
    peft_task_type = "CAUSAL_LM"

    def __init__(self, experiment: Experiment, device: Device) -> None:
        super().__init__(experiment, device)
        self._checkpoint = Checkpoint(experiment)
        self.revision = self._checkpoint.revision
        self._resized: str | None = None
        self.model = model = self.load_model(experiment.settings.quantized)
        self._prompter = Prompter(self._checkpoint, len(model.get_input_embeddings().weight))

    def load_model(self, quantized: bool) -> Any:
        model = self._checkpoint.load_model(AutoModelForCausalLM, self.device, quantized)
        # The checkpoint's own wishes (sampling, no cache, an end-of-text token) would let the arms
        # do unequal work. And with a static cache, transformers would compile unasked.
        model.generation_config = GenerationConfig(disable_compile=True)
        model.config.get_text_config().use_cache = True
        adapter, seed = self.experiment.adapter, self.experiment.settings.seed
        self._resized = fit_vocabulary(model, adapter, seed)
        return model

    def encode(self, text: str) -> list[int]:
        return self._prompter.encode(text)

    def prepare(self, models: Sequence[nn.Module], report: Report) -> Requests:
        notes = [self._resized, *map(methods.caveat, models)]
        if self._prompter.stands_in:
            notes.append("The model has no tokenizer, so each word or mark counts as one token.")
        for note in filter(None, notes):
            report(Note(note))
        requests: Requests = {}
        described: dict[str, list[Prompt]] = {}
        for category, prompts in self._prompter.by_category().items():
            requests[category], described[category] = self._batch(models, category, prompts, report)
        report(Prompts(described))
        return requests

    def run(self, model: Any, request: Request, marks: Marks) -> Any:
        call: _Call = request.payload
        # transformers would keep a static cache as long as that of the longest category so far.
        vars(unwrapped(model)).pop("_previous_max_cache_length", None)
        with closing(Slicer(model, marks.end_slice)) as slicer:
            slicer.begin_step(call.prefill_cuts)
            return model.generate(
                input_ids=call.input_ids,
                attention_mask=call.attention_mask,
                stopping_criteria=StoppingCriteriaList([_MarkTokens(call, marks, slicer)]),
                **methods.call_arguments(model, call.input_ids, call.params["num_beams"]),
                **call.params,
            )

    def render(self, request: Request, output: Any) -> str:
        return self._prompter.decode(output[0, request.size :].tolist())

    def passages(self, requests: Requests) -> list[Tensor]:
        settings = self.experiment.settings
        own_prompts = settings.prompts_file or settings.dataset
        left = settings.quality_tokens or (
            QUALITY_TOKENS if own_prompts else QUALITY_TOKENS_BY_DEFAULT
        )
        longest, chosen = min(left, LONGEST_PASSAGE), []
        for request in (r for turn in zip_longest(*requests.values()) for r in turn if r):
            call: _Call = request.payload
            ids = call.input_ids[0][call.attention_mask[0].bool()][:longest]
            if len(ids) <= left:
                left -= len(ids)
                chosen.append(ids)
        return chosen

    def predict(self, model: nn.Module, passage: Tensor) -> Tensor:
        ids = passage[None]
        output = model(
            input_ids=ids, attention_mask=torch.ones_like(ids), **methods.call_arguments(model, ids)
        )
        # Virtual tokens come first, and have logits of their own.
        logits: Tensor = output.logits[0, -len(passage) :]
        return logits

    def _batch(
        self, models: Sequence[nn.Module], category: str, prompts: list[Encoded], report: Report
    ) -> tuple[list[Request], list[Prompt]]:
        """Each prompt leads one batch, which the prompts after it fill."""
        settings = self.experiment.settings
        params = settings.generation_params(category)
        virtual = max(map(methods.virtual_tokens, models))
        room = self._room(category, params["max_new_tokens"], virtual)
        rows = [torch.tensor(prompt.ids[:room]) for prompt in prompts]
        if cut := sum(len(row) < len(p.ids) for row, p in zip(rows, prompts, strict=True)):
            report(
                Note(
                    f'{cut} of {len(prompts)} "{category}" prompts were cut to {room} tokens, to '
                    "fit the context with the output and any virtual tokens."
                )
            )
        if settings.cache_implementation == "static":
            length = max(map(len, rows)) + virtual + params["max_new_tokens"]
            params |= {"cache_implementation": "static", "max_cache_len": length}
        # A cut inside a compiled model would break its graph.
        sliced = self.device.kind == "cpu" and settings.pairing == "step"
        cuts = [
            plan_cuts(models, tokens * settings.batch_size)
            if sliced and not settings.torch_compile
            else Cuts()
            for tokens in (median_low(map(len, rows)), 1)
        ]
        requests, described = [], []
        for index, (row, prompt) in enumerate(zip(rows, prompts, strict=True)):
            batch = [rows[(index + n) % len(rows)] for n in range(settings.batch_size)]
            ids = self._pad(batch, self._prompter.pad_id)
            mask = self._pad([torch.ones_like(each) for each in batch], 0)
            requests.append(Request(category, index, ids.shape[1], _Call(ids, mask, params, *cuts)))
            described.append(
                Prompt(
                    prompt=prompt.text,
                    prompt_tokens=len(row),
                    cut_from_tokens=len(prompt.ids) if len(row) < len(prompt.ids) else None,
                    padded_tokens=ids.shape[1] if len(batch) > 1 else None,
                )
            )
        return requests, described

    def _pad(self, rows: list[Tensor], value: int) -> Tensor:
        """On the left, so that every row's last token is its own."""
        padded = nn.utils.rnn.pad_sequence(rows, True, value, padding_side="left")
        return padded.to(next(self.model.parameters()).device)

    def _room(self, category: str, new_tokens: int, virtual: int) -> int | None:
        """How many prompt tokens fit, or None for a model with no limit."""
        config = unwrapped(self.model).config.get_text_config()
        context = getattr(config, "max_position_embeddings", None)
        if not context or context < 0:
            return None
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
