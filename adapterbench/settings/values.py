"""The types of the settings, and the objects that some settings hold."""

import re
from typing import Annotated, Any, Literal, Self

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
from adapterbench.jsonfile import whole
from adapterbench.settings.forms import FORMS, RANK, form_named

MAX_PROMPTS = 10_000
_DTYPE_SPELLINGS = {
    **dict.fromkeys(["fp32", "f32", "float"], "float32"),
    **dict.fromkeys(["fp16", "f16", "half"], "float16"),
    "bf16": "bfloat16",
}


def normalized(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def as_dtype(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    name = normalized(value).removeprefix("torch.")
    return _DTYPE_SPELLINGS.get(name, name)


def as_gguf_type(value: Any) -> Any:
    return "f16" if as_dtype(value) == "float16" else normalized(value)


def checked_regex(pattern: str) -> str:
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
Dtype = Annotated[Literal["auto", "float32", "float16", "bfloat16"], BeforeValidator(as_dtype)]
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
_ARMS = ("base", "adapter", "merged", "control", "unquantized", *FORMS)


def _arm(name: str) -> str:
    if name in _ARMS or form_named(name):
        return name
    raise ValueError(suggest(name, _ARMS, f"Use {', '.join(_ARMS)} or rank-N.").rstrip("."))


ArmName = Annotated[
    str,
    BeforeValidator(normalized),
    AfterValidator(_arm),
    Field(json_schema_extra={"anyOf": [{"enum": [*_ARMS]}, {"pattern": f"^{RANK}$"}]}),
]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class GenerationParams(Strict):
    """Arguments of `generate` for one category.

    The list is closed, since others run code or make the work unequal. Each means what it does in
    transformers.
    """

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


class DatasetSettings(Strict):
    """A data set, from which prompts are drawn and on whose answers the models are scored.

    A file may be `.jsonl`, `.ndjson`, `.json`, `.csv`, `.tsv`, `.txt` or `.parquet`, in UTF-8 or
    UTF-16. A table may have up to 19 lines above its header. Rows with an empty prompt are skipped,
    and a warning names the columns that are not used. A line may have 4 MiB, and one JSON list 32
    MiB.

    The layouts of TRL, LLaMA-Factory, Axolotl and OpenAI give the conversation that their trainers
    see. `system`, `system_prompt` and `history` become the turns before the prompt. `tools` go to
    the chat template, and a call of a tool may be the answer. Of a preference pair, `chosen` is the
    answer.
    """

    name: Text
    """A file, `owner/name` on the hub, or with `--set` a folder that is laid out as on the hub."""
    config: Text | None = None
    """The configuration of a data set on the hub or in a folder."""
    split: Text | None = None
    """Its split. By default that is `train`, or else the first one."""
    column: Text | None = None
    """The column with the prompt, in any letter case.

    By default it is the first of `prompt`, `instruction`, `messages`, `conversations`, `question`,
    `text` and `chosen`. A column of messages always goes through the chat template.
    """
    template: Text | None = None
    """Text with `{column}` in it, in place of `column`. Write `{{` for a brace.

    A paragraph whose columns are all empty is dropped. Data with an `instruction` column gets
    Alpaca's template by default.
    """
    answer_column: Text | None = None
    """The column with the right answer.

    By default it is the first of `completion`, `output`, `response`, `answer`, `answers` and
    `chosen`, and for a classifier `label` or `labels`. A list in `answer` or `answers` holds
    several answers, and any of them is right. In another column, or with `match=json`, the list is
    itself the answer. In plain text, begin the answer with any space that belongs there.
    """
    num_samples: Annotated[Whole, Field(ge=1, le=MAX_PROMPTS)] = 12
    """How many prompts are drawn for the timing, by `seed`."""
    max_rows: Annotated[Whole, Field(ge=1)] | None = None
    """Draws from only the first rows. By default that is all, or 100,000 on the hub."""
    category_column: Text | None = None
    """The column that names each prompt's category. By default, prompts are sorted by length."""
    length_limits: list[TokenCount] = [64, 256]
    """The most tokens of a `short` and of a `medium` prompt. The rest are `long`."""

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


class Composition(Strict):
    """SmolVLM's architecture with random weights, built from two configs.

    The vision tower always has SigLIP's layers.
    """

    vision_encoder: Text
    """The model whose width, depth, heads, patch size and image size the tower takes."""
    language_model: Text
    """The model whose config the language half takes."""
    pixel_shuffle_factor: Annotated[Whole, Field(ge=1, le=64)] = 2
    """An image becomes its patches, divided by the square of this, in tokens."""


class LatencyTarget(Strict):
    """A target for latency, which is met if `share` of the requests keep both limits."""

    first_token_ms: Annotated[float, Field(gt=0)] | None = None
    """The longest time to the first token, from the request's scheduled arrival."""
    between_tokens_ms: Annotated[float, Field(gt=0)] | None = None
    """The longest mean time between a request's tokens."""
    share: Annotated[float, Field(ge=0.5, le=0.999)] = 0.9
    """The share of the requests that must keep both limits."""

    @model_validator(mode="after")
    def _has_a_limit(self) -> Self:
        if not (self.first_token_ms or self.between_tokens_ms):
            raise ValueError("give first_token_ms, between_tokens_ms or both")
        return self
