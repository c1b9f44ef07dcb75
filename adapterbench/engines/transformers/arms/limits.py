"""Finds the fields of an adapter's config whose values do not fit the base, or are null."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from adapterbench.engines.transformers.arms.registry import config_class_of, tuner_class_of
from adapterbench.engines.transformers.tensors import text_config
from adapterbench.errors import InputError, show
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.methods import INITS_THAT_SPLIT

# The values of these fields must divide the sides of each adapted layer.
_DIVISORS = (
    "vector_length",
    "block_size",
    "group_size",
    "gralora_k",
    "n_splits",
    "oft_block_size",
    "boft_block_size",
    "boft_block_num",
)

Problems = Iterator[tuple[str, str]]
"""Each is a field, and what is wrong with it."""


def matching(targets: str | list[str], names: Iterable[str]) -> list[str]:
    """Returns the names that a field such as `target_modules` picks."""
    if targets == "all-linear":
        return [name for name in names if "." in name]
    if isinstance(targets, str):
        # Some methods take a string for a name's end, where the others take it for a regex.
        return [name for name in names if re.fullmatch(targets, name) or name.endswith(targets)]
    return [name for name in names if any(f".{name}".endswith(f".{end}") for end in targets)]


def beyond_limits(spec: AdapterSpec, model: Any) -> Iterator[InputError]:
    """Returns an error for each field whose value is too large for the base.

    PEFT would pass over these, or meet them on a GPU as an assertion that ends the process.
    """
    init = str(spec.config.get("init_lora_weights"))
    splits = spec.quirks.splits_weights or init.startswith(INITS_THAT_SPLIT)
    ranks = _ranks(spec, model) if splits and not spec.weights else ()
    first: dict[str, str] = {}
    for field, problem in chain(_indices(spec, model), ranks):
        first.setdefault(field, problem)
    return (spec.error(field, problem) for field, problem in first.items())


def likely_cause(spec: AdapterSpec, model: Any) -> tuple[str, str] | None:
    """Returns a field that may be why PEFT has failed, and what is wrong with it.

    These are not checked beforehand, since whether they matter depends on the method.
    """
    return next(chain(_nulls(spec), _divisors(spec, model), _ranks(spec, model)), None)


def _nulls(spec: AdapterSpec) -> Problems:
    """Finds the fields that are null where their default is a number."""
    defaults = config_class_of(spec.method)
    for field, value in spec.config.items():
        if value is not None:
            continue
        default = getattr(defaults, field, None)
        if type(default) in (int, float):
            yield field, f"null is not a number. Give one, or remove the field to get {default}."


def _indices(spec: AdapterSpec, model: Any) -> Problems:
    """Finds the tokens and layers that the config names and the base lacks."""
    vocabulary = 0
    # A vision model or a denoiser has no tokens.
    with suppress(AttributeError, NotImplementedError):
        vocabulary = len(model.get_input_embeddings().weight)
    for field in ("token_indices", "trainable_token_indices", "cpt_token_ids"):
        value = spec.config.get(field)
        lists = value.values() if isinstance(value, dict) else [value]
        for index in (index for ids in lists if isinstance(ids, list) for index in ids):
            if type(index) is not int or not 0 <= index < vocabulary:
                yield field, f"{show(index)} is no token of the base. Use 0 to {vocabulary - 1}."
    layers = getattr(text_config(model), "num_hidden_layers", 0)
    chosen = spec.config.get("layers_to_transform")
    layer_indices = chosen if isinstance(chosen, list) else [chosen]
    for index in layer_indices:
        if type(index) is int and 0 < layers <= index:
            yield "layers_to_transform", f"{index} is no layer of the base. Use 0 to {layers - 1}."
    count = _size(spec, "adapter_layers")
    if 0 < layers < count:
        yield "adapter_layers", f"{count} is more than the base has. Use at most {layers}."


def _divisors(spec: AdapterSpec, model: Any) -> Problems:
    """Finds the block sizes and counts that do not divide the sides of an adapted layer."""
    shapes = _target_shapes(spec, model)
    common = math.gcd(*chain(*shapes.values()))
    fields = list(_DIVISORS)
    if spec.quirks.rank_counts_blocks:
        fields.append("r")
    for field in fields:
        for name, (rows, columns) in shapes.items():
            size = _size(spec, field)
            if size and (rows % size or columns % size):
                problem = f"{size} does not divide the base's {name}, which is {rows} by {columns}."
                yield field, f"{problem} Use a divisor of {common}."


def _ranks(spec: AdapterSpec, model: Any) -> Problems:
    """Finds the ranks that exceed the shorter side of an adapted layer."""
    pattern = spec.config.get("rank_pattern")
    shapes = _target_shapes(spec, model)
    narrowest_first = sorted(shapes, key=lambda name: min(shapes[name]))
    for name in narrowest_first:
        rows, columns = shapes[name]
        ranks = {field: _size(spec, field) for field in ("r", "effective_rank")}
        if isinstance(pattern, dict) and type(pattern.get(name)) is int:
            ranks = {f"rank_pattern.{name}": pattern[name]}
        for field, rank in ranks.items():
            if rank > min(rows, columns):
                problem = (
                    f"{rank} is too large for the base's {name}, which is {rows} by {columns}."
                )
                yield field, f"{problem} Use at most {min(rows, columns)}."


def _size(spec: AdapterSpec, field: str) -> int:
    """Returns a field's value or its default, or 0 if that is not a positive integer."""
    default = getattr(config_class_of(spec.method), field, None)
    value = spec.config.get(field, default)
    return value if type(value) is int and value > 0 else 0


def _target_shapes(spec: AdapterSpec, model: Any) -> dict[str, tuple[int, int]]:
    """Returns (out_features, in_features) for each kind of linear layer that is adapted."""
    tuner = tuner_class_of(spec.method)
    usual = getattr(tuner, "target_module_mapping", {}).get(getattr(model.config, "model_type", ""))
    targets = spec.config.get("target_modules") or usual or []
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "in_features")}
    return {
        name.rpartition(".")[2]: (layers[name].out_features, layers[name].in_features)
        for name in matching(targets, layers)
    }
