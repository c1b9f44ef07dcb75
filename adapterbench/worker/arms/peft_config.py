"""Turns an adapter's JSON into a PEFT config that fits the base, or says why it does not."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any

from torch import nn

from adapterbench.errors import InputError, raise_all, show, suggest
from adapterbench.experiment.adapter import MATCHED_LISTS, MODULE_PATTERNS, AdapterSpec
from adapterbench.experiment.methods import INITS_THAT_NEED_DATA
from adapterbench.experiment.settings import BenchmarkConfig
from adapterbench.schema.messages import Note, Report
from adapterbench.worker.arms.base import Base
from adapterbench.worker.arms.limits import beyond_limits, matching
from adapterbench.worker.arms.registry import config_class_of, has_method, is_prompt_learning
from adapterbench.worker.tensors import text_config

_DERIVED_FROM_BASE = ("token_dim", "num_layers", "num_attention_heads")
_EMPTY: tuple[Any, ...] = (None, False, "", [], {})
# PEFT saves a classifier's config with all of these, whichever the model has.
_HEADS = ("classifier", "pre_classifier", "score")
# These would point PEFT at another model, or at files, on the word of the config alone.
_REPLACED = ("base_model_name_or_path", "revision", "auto_mapping", "runtime_config")

_NO_KIND = {"class", "typing", "Optional", "Union", "None", "NoneType"}
Errors = Iterator[InputError]


def build_config(
    spec: AdapterSpec, extras: dict[str, Any], model: Any, base: Base, report: Report
) -> Any:
    config_class = config_class_of(spec.method)
    values = _known_values(spec, config_class, report) | extras
    raise_all(
        [
            *_unknown_overrides(spec, config_class),
            *_wrong_task(spec, base.peft_task_types, config_class),
            *_wrong_types(spec, config_class, values),
            *_unsupported(spec, values),
            *_unmatched_targets(spec, model, report),
            *beyond_limits(spec, model),
        ]
    )
    values["task_type"] = values.get("task_type") or base.peft_task_types[0]
    # Prompt encoders are thrown away on saving, so what is deployed is their table of outputs.
    # The other methods are built trainable, to learn which parameters those are.
    from_words = spec.quirks.starts_from_words and not spec.weights
    values["inference_mode"] = is_prompt_learning(config_class) and not from_words
    if "tokenizer_name_or_path" in {field.name for field in dataclasses.fields(config_class)}:
        values["tokenizer_name_or_path"] = base.experiment.model
    if str(values.get("init_lora_weights")).lower() == "eva":
        # EVA leaves the base alone, so trained weights replace all that it did.
        values["init_lora_weights"] = True
    if is_prompt_learning(config_class):
        _forget_other_base(spec, values, text_config(model), report)
    return config_class(**values)


def recorded(config: Any, spec: AdapterSpec, model_id: str) -> dict[str, Any]:
    """The config as it was used, in plain and repeatable JSON."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {str(key): plain(item) for key, item in value.items()}
        if isinstance(value, set | list | tuple):
            return [plain(item) for item in (sorted(value) if isinstance(value, set) else value)]
        if isinstance(value, Enum):
            return value.value
        return value if isinstance(value, str | int | float | None) else str(value)

    values = dict(plain(config.to_dict())) | {"base_model_name_or_path": model_id}
    if values.get("tokenizer_name_or_path"):
        values["tokenizer_name_or_path"] = model_id
    if values.get("adapters"):
        values["adapters"] = spec.config.get("adapters") or dict.fromkeys(
            values["adapters"], "fresh"
        )
    return values


def field_defaults(method: str) -> dict[str, Any] | None:
    """Of the fields that an experiment can set. None if this PEFT lacks the method."""
    if not has_method(method):
        return None
    return {
        field.name: field.default_factory() if callable(field.default_factory) else field.default
        for field in dataclasses.fields(config_class_of(method))
        if field.name not in (*_REPLACED, "peft_version")
    }


def _known_values(spec: AdapterSpec, config_class: Any, report: Report) -> dict[str, Any]:
    known = {field.name: field for field in dataclasses.fields(config_class)}
    for key, value in spec.config.items():
        if key not in {*known, *_REPLACED, *spec.overridden} and value not in _EMPTY:
            hint = suggest(key, known, "It may come from another version of PEFT.")
            report(Note(f"{spec.source}: {key}: unknown to this PEFT, and ignored. {hint}"))
    usable = {name for name, field in known.items() if field.init} - set(_REPLACED)
    return {key: value for key, value in spec.config.items() if key in usable}


def _unknown_overrides(spec: AdapterSpec, config_class: Any) -> Errors:
    """A file may come from another PEFT. A field on the command line is meant for this one."""
    known = [field.name for field in dataclasses.fields(config_class)]
    for key in spec.overridden.keys() - set(known):
        hint = suggest(
            key, [*known, *BenchmarkConfig.model_fields], f"Its fields are {', '.join(known)}."
        )
        yield spec.error(key, f"{spec.method} has no such field. {hint}")


def _wrong_task(spec: AdapterSpec, fit: Sequence[str | None], config_class: Any) -> Errors:
    if is_prompt_learning(config_class) and fit[0] is None:
        yield spec.error("peft_type", "this method adds tokens, and this model takes none.")
    elif (given := spec.config.get("task_type")) not in (None, *fit):
        fitting = " or ".join(map(show, dict.fromkeys([*fit, None])))
        yield spec.error("task_type", f"{show(given)} does not fit the task. Use {fitting}.")


def _wrong_types(spec: AdapterSpec, config_class: Any, values: dict[str, Any]) -> Errors:
    """PEFT checks few types: "use_dora": "false" would switch DoRA on.

    The hints are read as text, since one that does not resolve would hide all the others.
    """
    for field in dataclasses.fields(config_class):
        kinds = set(re.findall(r"\w+", str(field.type))) - _NO_KIND
        if (value := values.get(field.name)) is None:
            continue
        if kinds == {"bool"} and not isinstance(value, bool):
            yield spec.error(field.name, f"{show(value)} is not valid: use true or false.")
        if kinds <= {"int", "float"} and type(value) not in (int, float):
            yield spec.error(field.name, f"{show(value)} is not valid: use a number.")


def _unsupported(spec: AdapterSpec, values: dict[str, Any]) -> Errors:
    method = str(values.get("init_lora_weights"))
    if method.lower() in INITS_THAT_NEED_DATA and not (spec.weights and method.lower() == "eva"):
        yield spec.error(
            "init_lora_weights",
            f"{show(method)} needs a pass over training data first. Use true, which costs the "
            "same at inference, or bring the adapter converted to a plain LoRA.",
        )
    if values.get("arrow_config"):
        yield spec.error("arrow_config", "Arrow routes between several adapters. Measure one.")
    if values.get("shadow_model") not in (None, "mirror"):
        yield spec.error("shadow_model", 'an experiment may not load a second model. Use "mirror".')


def _unmatched_targets(spec: AdapterSpec, model: nn.Module, report: Report) -> Errors:
    """PEFT adapts the entries that match and says nothing about the rest."""
    modules = [name for name, _ in model.named_modules() if name]
    parameters = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    for field in MATCHED_LISTS:
        kind, names = ("parameter", parameters) if "parameters" in field else ("module", modules)
        given = spec.config.get(field) or []
        for entry in [given] if isinstance(given, str) else given:
            is_spare_head = field == "modules_to_save" and entry in _HEADS and spec.weights
            if is_spare_head or matching(entry if entry is given else [entry], names):
                continue
            depth = 2 if kind == "parameter" else 1
            ends = sorted({".".join(n.split(".")[-depth:]) for n in names if not n[-1].isdigit()})
            hint = suggest(entry, ends, f"Its {kind}s are {', '.join(ends)}.")
            error = spec.error(field, f"{show(entry)} matches no {kind} of the base. {hint}")
            if field == "exclude_modules":
                report(Note(str(error)))
            else:
                yield error
    for field in () if spec.quirks.patterns_are_a_record else MODULE_PATTERNS:
        for key in spec.config.get(field) or ():
            if not any(re.match(rf"(.*\.)?({key})$", name) for name in modules + parameters):
                report(Note(str(spec.error(field, f"{show(key)} matches no module. Remove it."))))


def _forget_other_base(
    spec: AdapterSpec, values: dict[str, Any], base: Any, report: Report
) -> None:
    """A saved prompt-learning config carries the shape of the base that it was made for."""
    given = {key: values[key] for key in _DERIVED_FROM_BASE if key in values}
    heads = getattr(base, "num_attention_heads", None)
    kv_heads = getattr(base, "num_key_value_heads", None) or heads
    width = getattr(base, "hidden_size", None)
    head_width = getattr(base, "head_dim", None) or (width or 0) // (heads or 1)
    fitting = {
        "token_dim": (None, width, head_width * (kv_heads or 0)),
        "num_layers": (None, getattr(base, "num_hidden_layers", None)),
        "num_attention_heads": (None, heads, kv_heads),
    }
    stale = [f"{key}={value}" for key, value in given.items() if value not in fitting[key]]
    if spec.weights:
        if stale:
            problem = "these weights are for another model. Set model_id to their own base."
            raise spec.error(", ".join(stale), problem)
        return
    for key in given:
        del values[key]
    if stale:
        if values.get("encoder_hidden_size") == given.get("token_dim"):
            values.pop("encoder_hidden_size", None)
        problem = "saved for another model, so derived again from this base. Remove these fields."
        report(Note(str(spec.error(", ".join(stale), problem))))
