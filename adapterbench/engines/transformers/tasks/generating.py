"""What the tasks share that call `generate`: a prefill step, then a decode step for each token."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from statistics import median_low
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, StoppingCriteria, StoppingCriteriaList

from adapterbench.engines.transformers.arms import methods
from adapterbench.engines.transformers.arms.sharing import shared_copy
from adapterbench.engines.transformers.arms.vocabulary import fit_vocabulary
from adapterbench.engines.transformers.tasks.interface import Workload
from adapterbench.engines.transformers.tasks.pretrained import open_checkpoint
from adapterbench.engines.transformers.tasks.prompting import Batch, Prompter
from adapterbench.engines.transformers.tasks.steps import (
    Slicer,
    SplitPoints,
    at_first_call,
    may_split,
    plan_splits,
)
from adapterbench.engines.transformers.tensors import text_config, unwrapped
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.events import Load, Note, Report
from adapterbench.stats.samples import DECODE, PREFILL
from adapterbench.worker.devices import Device
from adapterbench.worker.timing.turns import Request, Requests, StepCallbacks, in_turns

# The arms' outputs are compared on at most this many of the base's answers.
_MOST_ANSWERS = 32
# `by_sample` generates at most this many tokens.
_MOST_COMPARED_TOKENS = 16


@dataclass(frozen=True)
class Call:
    """The arguments of one call of `generate`, which are the payload of a request."""

    inputs: dict[str, Any]
    params: dict[str, Any]
    splits: dict[str, SplitPoints]
    """The points at which the steps of each phase are cut."""

    @property
    def tokens(self) -> Tensor:
        """The token ids that the model generates from."""
        key = "input_ids" if "input_ids" in self.inputs else "decoder_input_ids"
        ids: Tensor = self.inputs[key]
        return ids


@dataclass(frozen=True)
class Answered:
    """Inputs with the base's own answer, which all arms then read."""

    inputs: dict[str, Any]
    sequences: Tensor
    new_tokens: int


class Generating(Workload):
    """A task that calls `generate`.

    Its `wishes` are the checkpoint's own generation config, which the arms do not run with.
    """

    unit = "tokens"
    output = "tokens"
    task_settings: ClassVar[tuple[str, ...]] = (
        "max_new_tokens",
        "num_beams",
        "category_generation_params",
        "cache_implementation",
        "chat_template",
        "batch_size",
        "prompts_file",
        "dataset",
        "prompt_tokens",
    )
    auto_class: Any
    has_vocabulary = True

    def __init__(self, experiment: Experiment, device: Device) -> None:
        super().__init__(experiment, device)
        self.checkpoint = open_checkpoint(experiment)
        self.revision = self.checkpoint.revision
        self._resized: str | None = None
        self.notes: list[str] = []
        self.model = model = self.load_model(experiment.settings.quantized)
        self.prompter: Prompter = Prompter(
            self.checkpoint, len(model.get_input_embeddings().weight)
        )

    def load_config(self) -> Any:
        """Returns the config to load the model with, or None for the checkpoint's own."""

    def load_model(self, quantized: bool) -> Any:
        config = self.load_config()
        model = self.checkpoint.load_model(self.auto_class, self.device, quantized, config)
        # The checkpoint's generation config (sampling, no cache, an end-of-text token) would let
        # the arms do unequal work, so it is set aside as `wishes`. And with a static cache,
        # transformers would compile unasked.
        self.wishes = wishes = model.generation_config
        start = wishes.decoder_start_token_id
        if start is None:
            start = wishes.bos_token_id
        model.generation_config = GenerationConfig(
            disable_compile=True,
            decoder_start_token_id=start if model.config.is_encoder_decoder else None,
        )
        text_config(model).use_cache = True
        saved = self.saved.of_sound(self.experiment.adapters)
        self._resized = fit_vocabulary(model, saved, self.experiment.settings.seed)
        return model

    @property
    def has_another_vocabulary(self) -> bool:
        """Whether an adapter's weights made the base's vocabulary grow or shrink."""
        return self._resized is not None

    def encode(self, text: str) -> list[int]:
        return self.prompter.encode(text)

    def batches(self, virtual: int, report: Report) -> dict[str, list[Batch]]:
        """Returns the batches by category, with room for `virtual` virtual tokens."""
        device = next(self.model.parameters()).device
        size = self.experiment.settings.batch_size
        has_encoder = unwrapped(self.model).config.is_encoder_decoder
        room = partial(self.room, virtual=virtual)
        return self.prompter.batches(size, room, has_encoder, device, report)

    def encoder(self, model: Any) -> nn.Module | None:
        """Returns the part that runs as the first phase of prefill, if the model has one."""
        return None

    def encoding(self, model: Any) -> tuple[Any, str]:
        """Returns the object and the name of its method whose return ends the encoder's phase."""
        return self.encoder(model), "forward"

    def encoder_tokens(self, batch: Batch) -> int:
        """Returns about how many tokens or patches the encoder reads, for planning its slices."""
        return batch.tokens

    def requests(self, models: Sequence[nn.Module], report: Report) -> Requests:
        notes = [*dict.fromkeys(self.notes), self._resized]
        if self.prompter.stands_in:
            notes.append("The model has no tokenizer, so each word or mark counts as one token.")
        for note in filter(None, notes):
            report(Note(note))
        virtual = max(map(methods.virtual_tokens, models))
        return {
            category: self._requests(models, category, batches, virtual)
            for category, batches in self.batches(virtual, report).items()
        }

    def run(self, model: Any, request: Request, callbacks: StepCallbacks) -> Any:
        call: Call = request.payload
        # transformers would keep a static cache as long as that of the longest category so far.
        vars(unwrapped(model)).pop("_previous_max_cache_length", None)
        extras = methods.call_arguments(model, call.tokens, call.params["num_beams"])
        with closing(Slicer(model, callbacks.end_slice)) as slicer:
            slicer.begin_step(call.splits[self.stages[PREFILL][0]])
            with self._ending_the_encoder(model, call, callbacks, slicer):
                return model.generate(
                    **call.inputs,
                    stopping_criteria=StoppingCriteriaList([_EndOfToken(call, callbacks, slicer)]),
                    **extras,
                    **call.params,
                    **request.arguments,
                )

    def compiling_itself(self, request: Request) -> Request | None:
        settings = self.experiment.settings
        is_static = settings.cache_implementation == "static"
        if is_static and self.device.compiles_static_caches and not settings.torch_compile:
            return replace(request, arguments={**request.arguments, "disable_compile": False})
        return None

    def shortened(self, request: Request) -> Request:
        params = request.payload.params
        fewer = params | {"max_new_tokens": min(params["max_new_tokens"], 2)}
        return replace(request, payload=replace(request.payload, params=fewer))

    def by_sample(self, model: nn.Module, request: Request) -> Sequence[Tensor]:
        """Returns each sample's logits for the first tokens of a greedy generation."""
        call: Call = request.payload
        tokens = min(call.params["max_new_tokens"], _MOST_COMPARED_TOKENS)
        params = {"max_new_tokens": tokens, "num_beams": 1, "do_sample": False}
        params |= {"output_logits": True, "return_dict_in_generate": True}
        greedy = replace(request, payload=replace(call, params=call.params | params))
        return torch.stack(self.run(model, greedy, StepCallbacks()).logits, dim=1).unbind()

    def render(self, request: Request, output: Any) -> str:
        new_tokens = request.payload.params["max_new_tokens"]
        return self.prompter.decode(output[0, -new_tokens:].tolist())

    def evaluation_inputs(self, requests: Requests) -> Sequence[Any]:
        """Returns inputs together with the base's answers to them.

        There is no right answer to go by, so the arms are compared along the base's.
        """
        settings = self.experiment.settings
        chosen: list[Answered] = []
        users_inputs = settings.prompts_file or settings.dataset or self.experiment.attachments
        left: float | None = settings.quality_tokens
        most = _MOST_ANSWERS if users_inputs or left else len(requests)
        for request in in_turns(requests)[:most]:
            call: Call = request.payload
            if left is not None:
                left -= request.load.delivers
                if left < 0 and chosen:
                    break
            # bitsandbytes recasts the biases of a model that it runs.
            answer = self.run(shared_copy(self.model), request, StepCallbacks())
            chosen.append(Answered(call.inputs, answer, call.params["max_new_tokens"]))
        return chosen

    @property
    def context(self) -> float:
        """The number of positions that the model has, or infinity if it names no limit."""
        positions = getattr(text_config(self.model), "max_position_embeddings", None)
        return positions if positions and positions > 0 else math.inf

    def reads_alike(self, adapter: AdapterSpec) -> bool:
        return self.prompter.reads_alike(adapter)

    def room(self, category: str, virtual: int) -> int | None:
        """Returns how many prompt tokens fit, or None for a model with no limit."""
        context = self.context
        if context == math.inf:
            return None
        new_tokens = self.experiment.settings.generation_params(category)["max_new_tokens"]
        # An encoder has positions of its own.
        if unwrapped(self.model).config.is_encoder_decoder and new_tokens < context:
            room = int(context - virtual)
        else:
            room = int(context - virtual - new_tokens)
        if room >= 1:
            return room
        problem = (
            f"{new_tokens} new and {virtual} virtual tokens leave no room for a prompt in the "
            f"model's context of {context}. Use fewer."
        )
        if self.experiment.adapter and virtual > new_tokens:
            raise self.experiment.adapter.error("num_virtual_tokens", problem)
        by_category = new_tokens != self.experiment.settings.max_new_tokens
        prefix = f"category_generation_params.{category}." if by_category else ""
        raise self.experiment.error(f"{prefix}max_new_tokens", problem)

    def _requests(
        self, models: Sequence[nn.Module], category: str, batches: list[Batch], virtual: int
    ) -> list[Request]:
        settings = self.experiment.settings
        params = settings.generation_params(category)
        rows = settings.batch_size
        new_tokens = params["max_new_tokens"]
        lengths = [batch.length for batch in batches]
        splits = self._splits(models, batches)
        used = dict(params)
        if settings.cache_implementation == "static":
            longest = max(lengths) + virtual + new_tokens
            used |= {"cache_implementation": "static", "max_cache_len": longest}
        decoded = rows * params["num_beams"] * (new_tokens - 1)
        return [
            Request(
                category=category,
                index=index,
                size=lengths[index],
                payload=Call(inputs=batch.inputs, params=used, splits=splits),
                prompt=batch.prompt,
                load=Load(
                    delivers=rows * new_tokens,
                    volumes={PREFILL: batch.tokens, DECODE: decoded},
                    params=params,
                ),
            )
            for index, batch in enumerate(batches)
        ]

    def _splits(self, models: Sequence[nn.Module], batches: list[Batch]) -> dict[str, SplitPoints]:
        """Returns the points at which the steps of each phase are cut into slices."""
        settings = self.experiment.settings
        first_phase = self.stages[PREFILL][0]
        if not may_split(settings, self.device):
            return dict.fromkeys([first_phase, PREFILL, DECODE], SplitPoints())
        encoder = self.encoder(models[0])
        in_encoder = set(encoder.modules()) if encoder else set()
        rows = settings.batch_size
        tokens = median_low(batch.tokens for batch in batches)
        # The decoder of an encoder-decoder starts from a single token.
        prefilled = rows if unwrapped(self.model).config.is_encoder_decoder else tokens
        splits = {
            phase: plan_splits(models, count, lambda module: module not in in_encoder)
            for phase, count in ((PREFILL, prefilled), (DECODE, rows))
        }
        if encoder:
            count = median_low(map(self.encoder_tokens, batches))
            splits[first_phase] = plan_splits(models, count, lambda module: module in in_encoder)
        return splits

    def _ending_the_encoder(
        self, model: Any, call: Call, callbacks: StepCallbacks, slicer: Slicer
    ) -> AbstractContextManager[None]:
        """Returns a context in which the encoder's return ends a step, if it has its own phase."""
        phase = self.stages[PREFILL][0]
        if phase == PREFILL:
            return nullcontext()

        def end_phase() -> None:
            slicer.begin_step(call.splits[PREFILL])
            callbacks.end_step(phase)

        owner, method = self.encoding(model)
        return at_first_call(owner, method, after=end_phase)


class _EndOfToken(StoppingCriteria):
    """The hook that `generate` calls once after each token. It never stops the generation."""

    def __init__(self, call: Call, callbacks: StepCallbacks, slicer: Slicer) -> None:
        self._call = call
        self._callbacks = callbacks
        self._slicer = slicer
        self._tokens = 0
        self._go_on = torch.zeros(1, dtype=torch.bool, device=call.tokens.device)

    def __deepcopy__(self, memo: Any) -> "_EndOfToken":
        # For prompt tuning on an encoder-decoder, PEFT copies all arguments of `generate`.
        return self

    def __call__(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        self._tokens += 1
        # Where transformers defers its stop check, it runs one step too many and drops it.
        if self._tokens <= self._call.params["max_new_tokens"]:
            self._slicer.begin_step(self._call.splits[DECODE])
            self._callbacks.end_step(PREFILL if self._tokens == 1 else DECODE)
        return self._go_on
