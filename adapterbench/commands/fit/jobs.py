"""The jobs of `fit`, training and inference: each finds its peak at any batch size and length.

Also here are the optimizers that training uses, and the size of each further adapter in inference.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import LogitsProcessorList

from adapterbench.commands.fit.fakes import Fakes
from adapterbench.commands.fit.quantized import FLOAT32_BYTES, prepare_as_for_kbit_training
from adapterbench.engines.transformers.arms import Arm
from adapterbench.engines.transformers.arms.refusals import Unavailable
from adapterbench.engines.transformers.arms.sharing import shared_copy
from adapterbench.engines.transformers.arms.trainee import (
    OPTIMIZERS,
    MakeOptimizer,
    Trainee,
    trainable_copy,
)
from adapterbench.engines.transformers.operators import Watching
from adapterbench.engines.transformers.passes.training import Parts, TensorPeak, weigh_first_step
from adapterbench.engines.transformers.tasks.interface import Workload
from adapterbench.engines.transformers.tasks.training_data import STEP, training_requests
from adapterbench.engines.transformers.tensors import (
    address,
    named_tensors,
    size_in_bytes,
    text_config,
    unwrapped,
)
from adapterbench.errors import first_line
from adapterbench.stats.samples import PREFILL
from adapterbench.worker.timing.turns import AfterEachStep, Request, StepCallbacks

# bitsandbytes keeps Adam's moments in 8 bits only for a tensor of at least this many elements.
_LEAST_FOR_8_BITS = 4096
# Each block of this many 8-bit values has a scale in float32.
_BLOCK = 256

# The names in PEFT of the adapter, and of the copy that `further_adapter_bytes` adds.
_FIRST = "default"
_SECOND = "second_copy"


@dataclass(frozen=True)
class Shape:
    """The size of a job, and the choices that change its peak."""

    batch_size: int
    tokens: int | None
    """The tokens in each row, or None for a model that reads no text."""
    new_tokens: int | None = None
    checkpointing: bool = False
    in_bitsandbytes: bool = False
    """Whether the model is prepared for training as one that bitsandbytes has quantized."""
    old_card: bool = False
    """Whether the GPU is from before Ampere, and so lacks flash attention."""


class Job(ABC):
    """One use of an arm, whose peak can be found at any `Shape`."""

    shape: Shape
    """The shape that the settings ask for."""

    def __init__(self, arm: Arm, workload: Workload, fakes: Fakes, on_gpu: bool) -> None:
        self.arm = arm
        self._workload = workload
        self._fakes = fakes
        self._on_gpu = on_gpu
        self._settings = workload.experiment.settings

    @abstractmethod
    def parts(self, shape: Shape) -> Parts:
        """Runs the job at this shape, and returns the bytes of each part of its peak."""

    def _attention(self, dtype: torch.dtype, shape: Shape) -> AbstractContextManager[object]:
        """Returns a context that forces unfused attention where the planned GPU would use it.

        Without a fused kernel, a GPU keeps the scores of all heads.
        """
        config = text_config(self.arm.model)
        heads = getattr(config, "num_attention_heads", None)
        shares_keys = getattr(config, "num_key_value_heads", None) not in (None, heads)
        # Only flash attention takes heads that share keys, and it needs Ampere and half precision.
        is_unfused = shares_keys and (shape.old_card or dtype == torch.float32)
        return sdpa_kernel(SDPBackend.MATH) if self._on_gpu and is_unfused else nullcontext()

    def _resized(self, inputs: Mapping[str, Tensor], rows: int, tokens: int | None) -> Any:
        """Returns stand-ins for the inputs, with this many rows and tokens."""

        def resized(tensor: Tensor) -> Tensor:
            if tensor.is_floating_point():
                return self._fakes.like(tensor.new_empty(rows, *tensor.shape[1:]))
            size = (rows, tokens) if tokens and tensor.ndim == 2 else (rows, *tensor.shape[1:])
            return torch.ones(size, dtype=tensor.dtype)

        return {name: resized(tensor) for name, tensor in inputs.items()}


class Training(Job):
    def __init__(self, arm: Arm, workload: Workload, fakes: Fakes, on_gpu: bool) -> None:
        super().__init__(arm, workload, fakes, on_gpu)
        settings = self._settings
        self._batch = training_requests(workload, [arm.model])[STEP][0].payload[0]
        tokens = settings.sequence_length if workload.prompter else None
        self.shape = Shape(
            batch_size=settings.batch_size,
            tokens=tokens,
            checkpointing=settings.gradient_checkpointing,
        )

    def parts(self, shape: Shape) -> Parts:
        settings = self._settings.model_copy(update={"gradient_checkpointing": shape.checkpointing})
        model = trainable_copy(self.arm, settings)
        if shape.in_bitsandbytes:
            prepare_as_for_kbit_training(model, self._workload.model)
        optimizer = planned_optimizer(settings.optimizer, self._on_gpu)
        trainee = Trainee(
            self._fakes.fill(model), settings, scales_loss=False, make_optimizer=optimizer
        )
        dtype = getattr(torch, settings.autocast) if settings.autocast else unwrapped(model).dtype
        batch = self._resized(self._batch, shape.batch_size, shape.tokens)
        # Two batches are enough, since every later one needs as much memory as the second.
        with self._fakes, self._attention(dtype, shape), torch.enable_grad():
            return weigh_first_step(trainee, [batch] * min(settings.gradient_accumulation_steps, 2))


class Inference(Job):
    def __init__(self, arm: Arm, workload: Workload, fakes: Fakes, on_gpu: bool) -> None:
        super().__init__(arm, workload, fakes, on_gpu)
        groups = workload.requests([arm.model], lambda event: None).values()
        self._request = max((r for group in groups for r in group), key=_size_with_new_tokens)
        self._model: Any = fakes.fill(shared_copy(arm.model).eval().requires_grad_(False))
        first = next(iter(self._request.payload.inputs.values()))
        tokens = first.shape[1] if workload.prompter else None
        self.shape = Shape(
            batch_size=len(first),
            tokens=tokens,
            new_tokens=self._request.load.params.get("max_new_tokens"),
        )

    def parts(self, shape: Shape) -> Parts:
        """Returns the parts of the peak of inference.

        The peak is in the prefill or in the last step, so the steps between are not run.
        """
        watch = TensorPeak(self._model)
        call = self._request.payload
        inputs = self._resized(call.inputs, shape.batch_size, shape.tokens)
        attention = self._attention(unwrapped(self._model).dtype, shape)
        with self._fakes, attention, Watching(watch.note), torch.no_grad():
            if not shape.new_tokens:
                request = replace(self._request, payload=replace(call, inputs=inputs))
                self._workload.run(self._model, request, StepCallbacks())
                return watch.parts(watch.live.peak)
            cache = self._generate(inputs, 1, StepCallbacks())
            peak = watch.live.peak

            def forget_the_prefill(phase: str) -> None:
                if phase == PREFILL:
                    watch.live.peak = watch.live.now

            # To reach the last step at once, all new tokens but two are given as input.
            skipped = shape.new_tokens - 2
            if skipped >= 0:
                if unwrapped(self._model).config.is_encoder_decoder:
                    start = self._model.generation_config.decoder_start_token_id
                    inputs["decoder_input_ids"] = torch.full((shape.batch_size, skipped + 1), start)
                else:
                    inputs = self._resized(inputs, shape.batch_size, (shape.tokens or 0) + skipped)
                cache = self._generate(inputs, 2, AfterEachStep(forget_the_prefill))
        return watch.parts(max(peak, watch.live.peak), kv_cache=cache)

    def _generate(self, inputs: Any, tokens: int, callbacks: StepCallbacks) -> int:
        """Generates this many tokens, and returns the bytes of the KV cache."""
        call = self._request.payload
        params = call.params | {"max_new_tokens": tokens, "return_dict_in_generate": True}
        request = replace(
            self._request,
            payload=replace(call, inputs=inputs, params=params),
            arguments={"logits_processor": LogitsProcessorList([_real_scores])},
        )
        output = self._workload.run(self._model, request, callbacks)
        return size_in_bytes(_tensors_in(output.past_key_values))


def _size_with_new_tokens(request: Request) -> int:
    return request.size + int(request.load.params.get("max_new_tokens", 0))


def _real_scores(input_ids: Tensor, scores: Tensor) -> Tensor:
    """Returns real scores in place of fake ones, since `generate` needs values to go on.

    One real row serves every row of the batch.
    """
    return torch.arange(scores.shape[1], dtype=scores.dtype).neg().expand(scores.shape)


def _tensors_in(cache: Any) -> Iterator[Tensor]:
    if isinstance(cache, Tensor):
        yield cache
    elif isinstance(cache, list | tuple):
        yield from (tensor for item in cache for tensor in _tensors_in(item))
    elif "cache" in type(cache).__module__ or "Cache" in type(cache).__name__:
        yield from _tensors_in(list(vars(cache).values()))


def planned_optimizer(name: str, on_gpu: bool) -> MakeOptimizer:
    """Returns a maker of an optimizer that takes the memory that `name` would on the device."""
    if name.endswith("bit"):
        return partial(_InPlaceAdam, in_8_bits=name.endswith("8bit"))
    # On a GPU, torch updates all weights at once, which takes a copy of them.
    if on_gpu and name == "adamw":
        return partial(OPTIMIZERS[name], foreach=True)
    return OPTIMIZERS[name]


class _InPlaceAdam(torch.optim.Optimizer):
    """Stands in for the optimizers of bitsandbytes, whose kernels cannot run without values.

    Those kernels take no scratch space, so this only allocates Adam's two moments.
    """

    def __init__(self, parameters: Iterable[Tensor], rate: float, in_8_bits: bool) -> None:
        super().__init__(parameters, {"lr": rate})
        self._in_8_bits = in_8_bits

    def step(self, closure: Any = None) -> Any:
        for weight in self.param_groups[0]["params"]:
            moment_bytes = FLOAT32_BYTES * weight.numel()
            if self._in_8_bits and weight.numel() >= _LEAST_FOR_8_BITS:
                moment_bytes = weight.numel() + FLOAT32_BYTES * math.ceil(weight.numel() / _BLOCK)
            if weight.grad is not None and weight not in self.state:
                self.state[weight]["moments"] = weight.new_empty(
                    2 * moment_bytes, dtype=torch.uint8
                )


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
