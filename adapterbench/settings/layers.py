"""Merges layers of settings, and traces a bad value back to the layer that gave it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from adapterbench.errors import InputError, show, suggest
from adapterbench.jsonfile import MAX_DEPTH, parse_json, read_object

DEFAULTS_FILE = "default_benchmark_params.json"
# A commit hash, a tag or a data set's config can look like a number.
_TEXT_KEYS = (
    "revision",
    "adapter_revision",
    "dataset.config",
    "dataset.split",
    "dataset.column",
    "dataset.answer_column",
)
# A layer that sets one of these drops what earlier layers gave for the other.
_EXCLUSIVE_KEYS = {"prompts_file": "dataset", "dataset": "prompts_file"}
Model = TypeVar("Model", bound=BaseModel)


@dataclass(frozen=True)
class Layer:
    """The settings from one source, such as a file or an option. Later layers win."""

    source: str
    values: Mapping[str, Any]
    folder: Path | None = None
    """The folder of the file. It is None for what the user gave directly, as with `--set`."""


def packaged_defaults() -> Layer:
    package = Path(__file__).parents[1]
    # A wheel carries the file inside the package; a checkout keeps it beside the package.
    folder = package if (package / DEFAULTS_FILE).exists() else package.parent
    return Layer("the packaged defaults", read_object(folder / DEFAULTS_FILE), folder)


@cache
def default_settings() -> Mapping[str, Any]:
    return packaged_defaults().values


def parse_assignments(assignments: Sequence[str], option: str = "--set") -> list[Layer]:
    """Returns one layer for each `--set KEY=VALUE`, so that later ones win."""
    layers = []
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        parts = [part.strip() for part in key.split(".")]
        if not equals or not all(parts) or len(parts) > MAX_DEPTH:
            raise InputError(f"{option} {show(assignment)}: expected KEY=VALUE, such as seed=1.")
        try:
            value = parse_json(text, f"{option} {key}")
        except InputError:
            value = text
        if ".".join(parts) in _TEXT_KEYS and isinstance(value, int | float):
            value = text
        # A regex such as [1234] would be taken for a list.
        if parts == ["answer_pattern"] and not isinstance(value, str | None):
            value = text
        for part in reversed(parts):
            value = {part: value}
        layers.append(Layer(option, value))
    return layers


def split_overrides(overrides: Sequence[Layer]) -> tuple[list[Layer], list[Layer]]:
    """Splits overrides into those of the settings and those of the adapter's config.

    The latter stand under the key "adapter".
    """
    settings, adapter = [], []
    for layer in overrides:
        values = dict(layer.values)
        fields = values.pop("adapter", {})
        if not isinstance(fields, Mapping):
            raise InputError(f"{layer.source}: adapter: name a field, such as adapter.r=16.")
        settings.append(Layer(layer.source, values))
        if fields:
            adapter.append(Layer(layer.source, fields))
    return settings, adapter


def merge_layers(layers: Sequence[Layer]) -> dict[str, Any]:
    """Merges the layers in order. Some settings also clear what earlier layers gave for others."""
    merged: dict[str, Any] = {}
    for layer in layers:
        categories = merged.get("category_generation_params")
        if "max_new_tokens" in layer.values and isinstance(categories, dict):
            # A later max_new_tokens overrules those that earlier layers gave for a category.
            for params in categories.values():
                if isinstance(params, dict):
                    params.pop("max_new_tokens", None)
        values = _expanded_values(layer)
        if values.get("prompt_tokens"):
            # prompt_tokens makes one category, which replaces those of earlier layers.
            merged["category_generation_params"] = {}
        for key, rival in _EXCLUSIVE_KEYS.items():
            if values.get(key):
                merged[rival] = None
        merged = merge(merged, values)
    return merged


def _expanded_values(layer: Layer) -> Mapping[str, Any]:
    """Returns a layer's values. A data set that is given by its name alone becomes an object."""
    name = layer.values.get("dataset")
    if isinstance(name, str):
        return {**layer.values, "dataset": {"name": name}}
    return layer.values


def merge(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """Merges objects key by key, replaces any other value, and drops keys that are comments."""
    merged = dict(earlier)
    for key, value in later.items():
        if str(key).startswith("_") or key == "$schema":
            continue
        if isinstance(value, Mapping):
            below = merged.get(key)
            value = merge(below if isinstance(below, Mapping) else {}, value)
        merged[key] = value
    return merged


def origin(layers: Sequence[Layer], *keys: str | int) -> Layer:
    """Returns the layer that gave the setting at a path of keys.

    That is the last of the layers that go furthest along the path.
    """

    def reach(layer: Layer) -> int:
        value: Any = _expanded_values(layer)
        for depth, key in enumerate(keys):
            if not isinstance(value, Mapping) or key not in value:
                return depth
            value = value[key]
        return len(keys)

    return max(reversed(layers), key=reach)


def validate_layers(model: type[Model], layers: Sequence[Layer]) -> Model:
    try:
        return model(**merge_layers(layers))
    except ValidationError as error:
        problems = [_describe(model, problem, layers) for problem in error.errors()[:10]]
        raise InputError("\n".join(problems)) from None


def _describe(model: type[BaseModel], problem: ErrorDetails, layers: Sequence[Layer]) -> str:
    """Words one of pydantic's errors as a message that names the source, the key and the fix."""
    keys = problem["loc"]
    message = problem["msg"].removeprefix("Value error, ")
    if not keys:
        # The message of a check across settings starts with the keys at fault.
        at_fault = [origin(layers, key) for key in message.partition(":")[0].split(", ")]
        sources = dict.fromkeys(layer.source for layer in at_fault if layer is not layers[0])
        return f"{' and '.join(sources)}: {message}."
    place = f"{origin(layers, *keys).source}: {'.'.join(map(str, keys))}"
    if problem["type"] == "extra_forbidden":
        known = _keys_beside(model, keys)
        hint = suggest(str(keys[-1]), known, f"The keys are: {', '.join(known)}.")
        if len(keys) > 1 and keys[-1] in model.model_fields:
            hint = "It belongs at the top level."
        return f"{place}: unknown key. {hint}"
    if problem["type"] == "missing":
        return f"{place}: missing. Add it."
    if problem["type"] in ("model_type", "dict_type"):
        message = 'it should be an object, {"key": ...}'
    message = message.replace("Input should", "it should").replace("'", '"')
    return f"{place}: {show(problem['input'])} is not valid: {message[0].lower()}{message[1:]}."


def _keys_beside(model: type[BaseModel], keys: Sequence[str | int]) -> list[str]:
    """Returns the keys that are valid where the last of `keys` stands."""
    if len(keys) == 1:
        return list(model.model_fields)
    kinds = get_args(model.model_fields[str(keys[0])].annotation)
    return [key for kind in kinds for key in getattr(kind, "model_fields", ())]
