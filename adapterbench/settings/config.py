"""The settings of an experiment: their names, types and ranges."""

import json
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)

from adapterbench.errors import suggest
from adapterbench.files import write_atomically
from adapterbench.jsonfile import read_object, whole
from adapterbench.settings.forms import FORMS, RANK, form_named
from adapterbench.settings.layers import Layer, packaged_defaults, validate_layers

ENGINES = ("transformers", "llama.cpp", "vllm", "endpoint")
"""The values of the setting `engine`. Each has a folder in `engines/`."""
MAX_PROMPTS = 10_000
_MAX_REQUESTS = 100_000
_DTYPE_SPELLINGS = {
    **dict.fromkeys(["fp32", "f32", "float"], "float32"),
    **dict.fromkeys(["fp16", "f16", "half"], "float16"),
    "bf16": "bfloat16",
}


def _normalized(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _dtype(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    name = _normalized(value).removeprefix("torch.")
    return _DTYPE_SPELLINGS.get(name, name)


def _gguf_type(value: Any) -> Any:
    return "f16" if _dtype(value) == "float16" else _normalized(value)


def _regex(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"it is no regex: {error}") from None
    return pattern


Whole = Annotated[int, BeforeValidator(whole)]
TokenCount = Annotated[Whole, Field(ge=1, le=100_000)]
Seconds = Annotated[float, Field(gt=0, le=1e6)]
Text = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
Beams = Annotated[Whole, Field(ge=1, le=1024)]
Dtype = Annotated[Literal["auto", "float32", "float16", "bfloat16"], BeforeValidator(_dtype)]
BatchSize = Annotated[Whole, Field(ge=1, le=4096)]
AdapterCount = Annotated[Whole, Field(ge=1, le=1024)]
Rate = Annotated[float, Field(ge=0.01, le=1000)]
Task = Literal[
    "text-generation", "seq2seq", "image-text-to-text", "speech-to-text", "forward", "text-to-image"
]
Attention = Literal["auto", "eager", "sdpa", "flex_attention", "flash_attention_2"]
Optimizer = Literal[
    "adamw",
    "adamw_fused",
    "adamw_8bit",
    "paged_adamw_8bit",
    "paged_adamw_32bit",
    "sgd",
    "adafactor",
]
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
_ARMS = ("base", "adapter", "merged", "control", "unquantized", *FORMS)


def _arm(name: str) -> str:
    if name in _ARMS or form_named(name):
        return name
    raise ValueError(suggest(name, _ARMS, f"Use {', '.join(_ARMS)} or rank-N.").rstrip("."))


ArmName = Annotated[
    str,
    BeforeValidator(_normalized),
    AfterValidator(_arm),
    Field(json_schema_extra={"anyOf": [{"enum": [*_ARMS]}, {"pattern": f"^{RANK}$"}]}),
]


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


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class GenerationParams(_Strict):
    """Arguments of `generate`. The list is closed: others run code or make the work unequal."""

    max_new_tokens: TokenCount | None = None
    do_sample: bool | None = None
    temperature: Annotated[float, Field(gt=0)] | None = None
    top_k: Annotated[Whole, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    typical_p: Annotated[float, Field(gt=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    no_repeat_ngram_size: Annotated[Whole, Field(ge=0)] | None = None
    num_beams: Beams | None = None
    length_penalty: float | None = None
    use_cache: bool | None = None


class DatasetSettings(_Strict):
    name: Text
    config: Text | None = None
    split: Text | None = None
    column: Text | None = None
    template: Text | None = None
    answer_column: Text | None = None
    num_samples: Annotated[Whole, Field(ge=1, le=MAX_PROMPTS)] = 12
    max_rows: Annotated[Whole, Field(ge=1)] | None = None
    category_column: Text | None = None
    length_limits: list[TokenCount] = [64, 256]

    @field_validator("length_limits")
    @classmethod
    def _ascending(cls, limits: list[int]) -> list[int]:
        if len(limits) != 2 or limits[0] >= limits[1]:
            raise ValueError("give the most tokens of a short and of a medium prompt: [64, 256]")
        return limits

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.column and self.template:
            raise ValueError("column and template are both set. Keep one")
        return self


class Composition(_Strict):
    vision_encoder: Text
    language_model: Text
    pixel_shuffle_factor: Annotated[Whole, Field(ge=1, le=64)] = 2


class LatencyTarget(_Strict):
    """A target for latency, which is met if `share` of the requests keep both limits."""

    first_token_ms: Annotated[float, Field(gt=0)] | None = None
    between_tokens_ms: Annotated[float, Field(gt=0)] | None = None
    share: Annotated[float, Field(ge=0.5, le=0.999)] = 0.9

    @model_validator(mode="after")
    def _has_a_limit(self) -> Self:
        if not (self.first_token_ms or self.between_tokens_ms):
            raise ValueError("give first_token_ms, between_tokens_ms or both")
        return self


class BenchmarkConfig(_Strict):
    """Validated settings. Their defaults are in `default_benchmark_params.json` alone."""

    model_id: Resolved[Text]
    revision: Resolved[Text | None]
    adapter_id: OfTheAdapter[Text | None]
    adapter_revision: OfTheAdapter[Text | None]
    task: Annotated[Task, BeforeValidator(_normalized)]
    engine: Annotated[
        str, BeforeValidator(_normalized), Field(json_schema_extra={"enum": [*ENGINES]})
    ]
    gguf_type: Annotated[Literal["q8_0", "f16"], BeforeValidator(_gguf_type)]
    gguf_model: Resolved[Text | None]
    gguf_adapter: OfTheAdapter[Text | None]
    dtype: Resolved[Dtype]
    device: Resolved[Annotated[str, BeforeValidator(_normalized)]]
    num_threads: Resolved[Annotated[Whole, Field(ge=1, le=4096)] | None]
    use_4bit: bool
    bnb_4bit_quant_type: Annotated[Literal["nf4", "fp4"], BeforeValidator(_normalized)]
    bnb_4bit_use_double_quant: bool
    bnb_4bit_compute_dtype: Dtype
    use_8bit: bool
    random_weights: bool
    compose: Composition | None
    autocast_adapter_dtype: OfTheAdapter[bool]
    torch_compile: bool
    use_kernels: bool
    attn_implementation: Resolved[Annotated[Attention, BeforeValidator(_normalized)]]
    cache_implementation: Annotated[Literal["dynamic", "static"], BeforeValidator(_normalized)]
    seed: Measuring[Annotated[Whole, Field(ge=0, lt=2**32)]]
    prompts_file: Resolved[Text | None]
    dataset: Resolved[DatasetSettings | None]
    chat_template: bool
    chat_template_kwargs: dict[str, bool | int | float | Text | None]
    prompt_tokens: Annotated[Whole, Field(ge=1, le=2**21)] | None
    images: Resolved[Annotated[list[Text], Field(min_length=1)] | None]
    image_size: Annotated[Whole, Field(ge=8, le=8192)] | None
    image_splitting: bool | None
    audio: Resolved[Annotated[list[Text], Field(min_length=1)] | None]
    batch_size: BatchSize
    batch_sizes: Annotated[list[BatchSize], Field(min_length=1, max_length=16)] | None
    num_beams: Beams
    max_new_tokens: TokenCount
    category_generation_params: dict[str, GenerationParams]
    num_inference_steps: Annotated[Whole, Field(ge=1, le=1000)]
    images_per_prompt: BatchSize
    guidance_scale: Annotated[float, Field(ge=0, le=100)] | None
    sequence_length: OfTraining[Annotated[Whole, Field(ge=2, le=2**21)]]
    gradient_checkpointing: OfTraining[bool]
    gradient_accumulation_steps: OfTraining[BatchSize]
    autocast: OfTraining[Annotated[Literal["bfloat16", "float16"], BeforeValidator(_dtype)] | None]
    optimizer: OfTraining[Annotated[Optimizer, BeforeValidator(_normalized)]]
    arms: Measuring[Annotated[list[ArmName], Field(min_length=1)]]
    pairing: Measuring[Annotated[Literal["step", "run"], BeforeValidator(_normalized)]]
    warmup_runs: Measuring[Annotated[Whole, Field(ge=0, le=10_000)]]
    num_inference_runs: Measuring[Annotated[Whole, Field(ge=1, le=1_000_000)]]
    precision_pct: Measuring[Annotated[float, Field(gt=0, le=100)] | None]
    time_budget_s: Measuring[Seconds | None]
    timeout_s: Incidental[Seconds | None]
    quality: Measuring[bool]
    quality_tokens: Measuring[Annotated[Whole, Field(ge=2)] | None]
    answer_samples: Measuring[Annotated[Whole, Field(ge=2, le=MAX_PROMPTS)]]
    match: Measuring[Annotated[Literal["auto", Rule], BeforeValidator(_normalized)]]
    answer_pattern: Measuring[Annotated[Text, AfterValidator(_regex)] | None]
    answer_max_tokens: Measuring[TokenCount | None]
    general_text: Measuring[Text | None]
    energy: Measuring[
        Annotated[Literal["off", "measure", "estimate"], BeforeValidator(_normalized)]
    ]
    energy_rounds: Measuring[Annotated[Whole, Field(ge=2, le=1000)]]
    energy_block_s: Measuring[Annotated[float, Field(ge=1, le=3600)]]
    adapter_counts: Measuring[Annotated[list[AdapterCount], Field(min_length=1, max_length=8)]]
    concurrency: Measuring[Annotated[list[AdapterCount], Field(min_length=1, max_length=8)] | None]
    request_rate: Measuring[Annotated[list[Rate], Field(min_length=1, max_length=8)] | None]
    traffic_s: Measuring[Seconds]
    latency_target: Measuring[LatencyTarget | None]
    mixed_adapters: Measuring[AdapterCount]
    popularity_skew: Measuring[Annotated[float, Field(ge=0, le=10)]]
    lora_off: Measuring[bool]
    request_timeout_s: Incidental[Seconds]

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
