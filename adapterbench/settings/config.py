"""The settings of an experiment: their names, types and ranges."""

import json
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    field_validator,
    model_validator,
)

from adapterbench.files import write_atomically
from adapterbench.jsonfile import read_object
from adapterbench.settings.layers import Layer, packaged_defaults, validate_layers
from adapterbench.settings.values import (
    MAX_PROMPTS,
    AdapterCount,
    ArmName,
    Attention,
    BatchSize,
    Beams,
    Composition,
    DatasetSettings,
    Dtype,
    GenerationParams,
    LatencyTarget,
    Optimizer,
    Rate,
    Seconds,
    Strict,
    Task,
    Text,
    TokenCount,
    Whole,
    as_dtype,
    as_gguf_type,
    checked_regex,
    normalized,
)

ENGINES = ("transformers", "llama.cpp", "vllm", "endpoint")
"""The values of the setting `engine`. Each has a folder in `engines/`."""
_MAX_REQUESTS = 100_000


Rule = Literal["exact", "number", "json", "contains", "chrf"]
"""The rules by which an answer can be marked."""
# `apply_chat_template` takes these itself, and does not hand them to the template as they are.
_NOT_OF_THE_TEMPLATE = (
    "conversation",
    "messages",
    "chat_template",
    "tools",
    "documents",
    "add_generation_prompt",
    "continue_final_message",
    "tokenize",
    "tokenizer_kwargs",
    "padding",
    "truncation",
    "max_length",
)


# A setting changes the work that is timed, unless its field has one of these roles. The roles tell
# which settings count when a result is compared with another, or with its folder.
_T = TypeVar("_T")
Measuring = Annotated[_T, "measuring"]
"""The setting says how well the work is measured."""
Incidental = Annotated[_T, "measuring", "incidental"]
"""The setting changes no figure of a run that succeeds."""
OfTheAdapter = Annotated[_T, "of the adapter"]
"""The setting is part of what is being judged."""
Resolved = Annotated[_T, "resolved"]
"""The setting changes the work, but results are compared by its resolved value.

For example, "auto" resolves to a dtype.
"""
OfTraining = Annotated[_T, "of training"]
"""The setting changes the work of a training step, and no other work."""
Role = Literal["measuring", "incidental", "of the adapter", "resolved", "of training"]


class BenchmarkConfig(Strict):
    """The settings of an experiment.

    They are merged from layers, of which later ones win: the packaged defaults, the suite's
    `default_benchmark_params.json`, the base and the task that trained weights imply, the folder's
    `benchmark_params.json`, and `--set KEY=VALUE`. Objects merge key by key. A layer that sets
    `max_new_tokens` replaces earlier lengths by category, and `dataset` and `prompts_file` replace
    each other.

    An unknown key is an error, but one that starts with `_` is a comment. JSON may have comments
    and trailing commas. A relative path starts at the file that gives it, or else at the suite's
    root.

    A folder may be a stranger's, so it is treated as data. The files that it names must lie inside
    the suite or the folder. It cannot name a program or a server's address, and it cannot make
    PEFT, diffusers or a model run code of its own.
    """

    model_id: Resolved[Text]
    """The base model, as a hub id or a local folder."""
    revision: Resolved[Text | None]
    """Its branch, tag or commit on the hub."""
    adapter_id: OfTheAdapter[Text | None]
    """A trained adapter, in place of the folder's own.

    It is a folder, `owner/name` on the hub, or `owner/name/subfolder`. For a diffusion LoRA it may
    be one safetensors file, in diffusers' or kohya's naming.
    """
    adapter_revision: OfTheAdapter[Text | None]
    """That adapter's branch, tag or commit on the hub."""
    task: Annotated[Task, BeforeValidator(normalized)]
    """What the model does.

    Unless you set it, it is inferred from the checkpoint, and a warning says so. A vision-language
    model that was tuned on text alone is timed on text.
    """
    engine: Annotated[
        str, BeforeValidator(normalized), Field(json_schema_extra={"enum": [*ENGINES]})
    ]
    """What runs the models. `--endpoint` sets it to `endpoint`.

    A server runs only a plain LoRA unmerged. It gives no peak memory and no loss, and it decodes
    greedily.
    """
    gguf_type: Annotated[Literal["q8_0", "f16"], BeforeValidator(as_gguf_type)]
    """The precision to which the base is converted for llama.cpp.

    Llama, Mistral, Qwen 2 and Qwen 3 can be converted. The files are cached, and may be deleted.
    """
    gguf_model: Resolved[Text | None]
    """Your own `.gguf` file of the base, for another architecture or quantization."""
    gguf_adapter: OfTheAdapter[Text | None]
    """Your own `.gguf` file of the LoRA. Without it, the folder's LoRA is converted."""
    dtype: Resolved[Dtype]
    """The base's precision.

    `auto` is float32 on a CPU and for a diffusion pipeline. Otherwise it is the checkpoint's, with
    float16 on a card that lacks bfloat16.
    """
    device: Resolved[Annotated[str, BeforeValidator(normalized)]]
    """`auto`, `cpu`, `mps`, `cuda`, `xpu`, or one GPU such as `cuda:1`.

    Without a number, the GPU with the most free memory is taken. A model that outgrows 80% of it
    spreads over the next.
    """
    num_threads: Resolved[Annotated[Whole, Field(ge=1, le=4096)] | None]
    """torch's CPU threads. `null` leaves them to torch, within a container's CPU quota."""
    use_4bit: bool
    """Quantizes the base of every model to 4 bits with bitsandbytes, on a CPU too.

    Set it for an adapter that was trained so, since its files do not say. Overheads are then
    against the quantized base.
    """
    bnb_4bit_quant_type: Annotated[Literal["nf4", "fp4"], BeforeValidator(normalized)]
    """The kind of 4-bit number."""
    bnb_4bit_use_double_quant: bool
    """Whether the scales are quantized too."""
    bnb_4bit_compute_dtype: Dtype
    """The precision of the arithmetic in 4-bit layers. `auto` follows `dtype`."""
    use_8bit: bool
    """Like `use_4bit`, for 8 bits. A checkpoint that is quantized already needs neither."""
    random_weights: bool
    """Builds the base from its config, with no download of weights.

    Times and memory hold, but there are no figures on its predictions. Without a tokenizer, each
    word or mark is a token.
    """
    compose: Composition | None
    """Builds a vision-language model from two configs, to see what it would cost untrained."""
    autocast_adapter_dtype: OfTheAdapter[bool]
    """PEFT's option that keeps an adapter in float32 on a half-precision base."""
    torch_compile: bool
    """Compiles every model on its own, with dynamic shapes and without CUDA graphs.

    The time to compile is reported apart. On a CPU it needs a C++ compiler.
    """
    use_kernels: bool
    """Lets transformers and bitsandbytes download kernels from the hub and run them."""
    attn_implementation: Resolved[Annotated[Attention, BeforeValidator(normalized)]]
    """The attention kernel. `auto` leaves the choice to transformers."""
    cache_implementation: Annotated[Literal["dynamic", "static"], BeforeValidator(normalized)]
    """The KV cache.

    With `static` on a GPU, transformers compiles the decode step, so the models take turns by whole
    generations.
    """
    seed: Measuring[Annotated[Whole, Field(ge=0, lt=2**32)]]
    """The seed of fresh adapters, random weights, a data set's sample and sampled tokens."""
    prompts_file: Resolved[Text | None]
    """A JSON file of prompts by category, such as `{"chat": ["How do tides work?"]}`.

    It may have 32 MiB, 10,000 prompts and 100 categories. The default categories are `short`,
    `medium` and `long`, of about 16, 128 and 512 tokens. A prompt that does not fit the context
    loses its end, and the result says so.
    """
    dataset: Resolved[DatasetSettings | None]
    """A data set, as its name alone or as an object with the keys below."""
    chat_template: bool
    """Sends each prompt through the tokenizer's chat template, as a user's message."""
    chat_template_kwargs: dict[str, bool | int | float | Text | None]
    """Options of the chat template, such as `{"enable_thinking": false}`."""
    prompt_tokens: Annotated[Whole, Field(ge=1, le=2**21)] | None
    """Times three prompts of exactly this many tokens, in place of the usual categories."""
    images: Resolved[Annotated[list[Text], Field(min_length=1)] | None]
    """An image file or a folder, or a list of them, for a model that reads images.

    PNG, JPEG, WebP, GIF, BMP and TIFF are read, up to 100 files of 32 MiB. `null` is a drawing of a
    house.
    """
    image_size: Annotated[Whole, Field(ge=8, le=8192)] | None
    """The pixels a side of the images that are made or read. `null` leaves it to the model."""
    image_splitting: bool | None
    """Whether a vision-language model cuts an image into tiles. `null` leaves it to the model."""
    audio: Resolved[Annotated[list[Text], Field(min_length=1)] | None]
    """A sound file or a folder, or a list of them, for a model that hears.

    WAV, FLAC, Ogg, Opus and MP3 are read, up to 100 files of 32 MiB. `null` is 7.5 s of English,
    spoken by eSpeak NG.
    """
    batch_size: BatchSize
    """The prompts in one call. Times are for the whole batch.

    Each prompt leads one batch, which the prompts after it fill, padded on the left. PEFT puts
    virtual tokens before the padding, so the text of prompt tuning can differ from that of a prompt
    alone.
    """
    batch_sizes: Annotated[list[BatchSize], Field(min_length=1, max_length=16)] | None
    """For the task `forward`: several batch sizes in one run, each as a category."""
    num_beams: Beams
    """The beams of a beam search, from 2 on."""
    max_new_tokens: TokenCount
    """The tokens that every model generates when it is timed, even past its end token."""
    category_generation_params: dict[str, GenerationParams]
    """Arguments of `generate` by category. The checkpoint's own are ignored in timing."""
    num_inference_steps: Annotated[Whole, Field(ge=1, le=1000)]
    """For `text-to-image`: the denoising steps."""
    images_per_prompt: BatchSize
    """For `text-to-image`: the images for each prompt."""
    guidance_scale: Annotated[float, Field(ge=0, le=100)] | None
    """For `text-to-image`: the guidance. `null` is the pipeline's own."""
    sequence_length: OfTraining[Annotated[Whole, Field(ge=2, le=2**21)]]
    """For training: the tokens in each row. Texts are packed, so that every row is full."""
    gradient_checkpointing: OfTraining[bool]
    """For training: computes activations again in the backward pass, to save memory."""
    gradient_accumulation_steps: OfTraining[BatchSize]
    """For training: the batches in one optimizer step."""
    autocast: OfTraining[
        Annotated[Literal["bfloat16", "float16"], BeforeValidator(as_dtype)] | None
    ]
    """For training: the dtype of mixed precision, or `null` for none."""
    optimizer: OfTraining[Annotated[Optimizer, BeforeValidator(normalized)]]
    """For training: one of torch's optimizers, or an 8-bit or paged one of bitsandbytes."""
    arms: Measuring[Annotated[list[ArmName], Field(min_length=1)]]
    """The models to compare with the base.

    `control` is a second base. `unquantized` is the original of a quantized base. `merged` is
    merged into the base as it is, even a quantized one. The other names are the forms of `ship`.
    """
    pairing: Measuring[Annotated[Literal["step", "run"], BeforeValidator(normalized)]]
    """`step` for lockstep. `run` alternates whole generations, which is far noisier."""
    warmup_runs: Measuring[Annotated[Whole, Field(ge=0, le=10_000)]]
    """The untimed generations of each model. The first always runs, and may be shortened."""
    num_inference_runs: Measuring[Annotated[Whole, Field(ge=1, le=1_000_000)]]
    """The timed generations of each prompt, as far as the budget allows."""
    precision_pct: Measuring[Annotated[float, Field(gt=0, le=100)] | None]
    """Times until every model's interval is within this many points either side."""
    time_budget_s: Measuring[Seconds | None]
    """The seconds after which timing stops, or `null` for no limit.

    One generation of each category always runs. Untimed repeats and pauses spend no budget, and a
    busy machine adds to it. In a server, and with `pairing: "run"`, timing goes on for up to twice
    the budget until each category has three generations, since fewer give no useful interval.

    Unless you set it, a run whose merged model needs only a check takes 14 s. A suite takes up to
    six budgets for an experiment. `pairing: "run"`, a server without `request_rate` and most other
    commands take 95 s, which grows with each model past three.
    """
    timeout_s: Incidental[Seconds | None]
    """The seconds, downloads included, after which the run is stopped and fails."""
    quality: Measuring[bool]
    """Whether the models' outputs are compared, and their answers scored."""
    quality_tokens: Measuring[Annotated[Whole, Field(ge=2)] | None]
    """On how many tokens the outputs are compared.

    `null` is 8,192 of your own prompts, or 200 of the default ones. Each prompt is read up to its
    first 1,024 tokens.
    """
    answer_samples: Measuring[Annotated[Whole, Field(ge=2, le=MAX_PROMPTS)]]
    """How many rows of a data set are scored.

    A row that has no answer, is too long or is refused by the chat template is left out, and a
    warning counts those.
    """
    match: Measuring[Annotated[Literal["auto", Rule], BeforeValidator(normalized)]]
    """The rule that marks an answer. `auto` chooses by the expected answers.

    `exact` ignores outer space, and letter case only in `true` and `false`. `number` takes the
    final number, so `$1,000.00` is 1000. `json` takes any key order, and also calls of tools.
    `contains` looks for whole words in any case. `chrf` gives a score by sacreBLEU's chrF.
    """
    answer_pattern: Measuring[Annotated[Text, AfterValidator(checked_regex)] | None]
    """A regex that picks the final answer: its last match, or that match's first group.

    Without one, a thought is dropped, and the answer is what follows `####`, `Answer:` or `The
    answer is`, or what stands in a LaTeX box or in `<answer>` tags.
    """
    answer_max_tokens: Measuring[TokenCount | None]
    """The most tokens of an output that is scored.

    By default that is 256 or twice the expected answer, and 4,096 more for a thought.
    """
    general_text: Measuring[Text | None]
    """A `.txt` or `.md` file on which forgetting is measured.

    Its first 2,048 tokens are read, or `quality_tokens`. `null` is seven model-written paragraphs
    of English.
    """
    energy: Measuring[Annotated[Literal["off", "measure", "estimate"], BeforeValidator(normalized)]]
    """`measure` reads hardware counters through zeus, and `estimate` asks codecarbon offline.

    Counters cover the whole chip, so other work on it counts too. An estimate is little more than
    time in another unit. Where a counter is missing or frozen, the result gives the reason and no
    figure.
    """
    energy_rounds: Measuring[Annotated[Whole, Field(ge=2, le=1000)]]
    """The blocks that each model runs while its energy is read."""
    energy_block_s: Measuring[Annotated[float, Field(ge=1, le=3600)]]
    """The least seconds of such a block. Counters are too slow for single steps."""
    adapter_counts: Measuring[Annotated[list[AdapterCount], Field(min_length=1, max_length=8)]]
    """For `serving`: the numbers of adapters to load."""
    concurrency: Measuring[Annotated[list[AdapterCount], Field(min_length=1, max_length=8)] | None]
    """In a server: numbers of clients that each wait for their reply, such as `[1, 4, 16]`."""
    request_rate: Measuring[Annotated[list[Rate], Field(min_length=1, max_length=8)] | None]
    """In a server: the rates to try, in requests a second.

    Requests arrive at random and wait for no reply. A model has no figures from the rate at which
    the server refuses, is overloaded or falls behind, or at which the client cannot keep its
    schedule.
    """
    traffic_s: Measuring[Seconds]
    """The seconds of requests that each model gets at each rate. It gets 24 requests at least."""
    latency_target: Measuring[LatencyTarget | None]
    """With `request_rate`: the latency that the server must keep."""
    mixed_adapters: Measuring[AdapterCount]
    """How many copies of the adapter a server holds for a mixed load."""
    popularity_skew: Measuring[Annotated[float, Field(ge=0, le=10)]]
    """The nth adapter of a mix gets 1 / n to this power of the first one's requests."""
    lora_off: Measuring[bool]
    """Whether two more servers are started, to measure what enabling LoRA costs the base.

    Two processes differ by themselves, so that interval includes an assumed SD of 2 points.
    """
    request_timeout_s: Incidental[Seconds]
    """How long a server may stay silent, while it starts or in a request."""

    def __init__(self, /, **values: Any) -> None:
        super().__init__(**{**packaged_defaults().values, **values})

    @field_validator("engine")
    @classmethod
    def _known_engine(cls, engine: str) -> str:
        if engine not in ENGINES:
            raise ValueError(f"it should be {' or '.join(map(repr, ENGINES))}")
        return engine

    @field_validator("chat_template_kwargs")
    @classmethod
    def _options_of_the_template(cls, options: dict[str, Any]) -> dict[str, Any]:
        for name in options:
            if name in _NOT_OF_THE_TEMPLATE or name.startswith("return_"):
                raise ValueError(
                    f"{name} is no option of a template, as enable_thinking is. Remove it"
                )
        return options

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|(cuda|xpu)(:\d{1,2})?", device):
            raise ValueError("use auto, cpu, mps, cuda or xpu, or one GPU such as cuda:1")
        return device

    @field_validator(
        "images", "audio", "adapter_counts", "concurrency", "request_rate", mode="before"
    )
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | int | float) else value

    @field_validator("adapter_counts", "concurrency", "request_rate")
    @classmethod
    def _in_order(cls, counts: list[float] | None) -> list[float] | None:
        return sorted(set(counts)) if counts else counts

    @field_validator("arms")
    @classmethod
    def _compared_arms(cls, arms: list[str]) -> list[str]:
        compared = [arm for arm in dict.fromkeys(arms) if arm != "base"]
        if not compared:
            raise ValueError('base always runs; add a model to compare with it, such as "adapter"')
        return compared

    @model_validator(mode="after")
    def _compatible(self) -> Self:
        # Each message starts with the keys at fault, which lets the error name their files.
        if self.use_4bit and self.use_8bit:
            raise ValueError("use_4bit, use_8bit: both are true. Turn one of them off")
        if "unquantized" in self.arms and not self.quantized:
            raise ValueError('arms: "unquantized" needs use_4bit or use_8bit. Turn one of them on')
        if self.prompts_file and self.dataset:
            raise ValueError("prompts_file, dataset: both are set. Keep one")
        if self.compose and self.task != "image-text-to-text":
            raise ValueError('compose, task: a composed model needs the task "image-text-to-text"')
        if self.precision_pct and self.time_budget_s is None:
            raise ValueError(
                "precision_pct, time_budget_s: an aim may be out of reach, so it needs a budget. "
                "Set time_budget_s"
            )
        if self.latency_target and not self.request_rate:
            raise ValueError(
                "latency_target, request_rate: a target needs rates to try. Set request_rate, "
                "as in [1, 2, 4]"
            )
        if max(self.request_rate or [0]) * self.traffic_s > _MAX_REQUESTS:
            raise ValueError(
                f"request_rate, traffic_s: a model would get over {_MAX_REQUESTS:,} requests at "
                "one rate. Lower one of them"
            )
        return self

    @property
    def quantized(self) -> bool:
        return self.use_4bit or self.use_8bit

    @property
    def under_load(self) -> bool:
        return bool(self.concurrency or self.request_rate)

    @property
    def untrained(self) -> bool:
        return self.random_weights or self.compose is not None

    def generation_params(self, category: str) -> dict[str, Any]:
        """Returns the arguments of `generate` for a category, which overrule the checkpoint's."""
        given = self.category_generation_params.get(category, GenerationParams())
        return {
            "max_new_tokens": self.max_new_tokens,
            "num_beams": self.num_beams,
            "do_sample": False,
            "use_cache": True,
            **given.model_dump(exclude_none=True),
        }

    @classmethod
    def with_role(cls, *roles: Role) -> list[str]:
        """Returns the names of the settings that have any of these roles."""
        fields = cls.model_fields.items()
        return [key for key, field in fields if any(role in field.metadata for role in roles)]

    @classmethod
    def from_layers(cls, *layers: Layer) -> Self:
        return validate_layers(cls, [packaged_defaults(), *layers])

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any]) -> Self:
        return cls.from_layers(Layer("settings", config_dict))

    @classmethod
    def from_json(cls, json_path: str | os.PathLike[str]) -> Self:
        return cls.from_layers(Layer(str(json_path), read_object(Path(json_path))))

    def to_dict(self) -> dict[str, Any]:
        categories = self.category_generation_params.items()
        given = {name: params.model_dump(exclude_none=True) for name, params in categories}
        return self.model_dump() | {"category_generation_params": given}

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(Path(path), json.dumps(self.to_dict(), indent=2) + "\n")

    def merge_from_dict(self, config_dict: dict[str, Any]) -> None:
        """Lays `config_dict` over these settings, in place. Bad values change nothing."""
        merged = self.from_layers(Layer("settings", self.to_dict()), Layer("settings", config_dict))
        for name, value in merged:
            setattr(self, name, value)
