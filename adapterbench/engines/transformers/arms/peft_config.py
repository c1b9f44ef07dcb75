"""Turns an adapter's JSON into a PEFT config that fits the base, or says why it does not."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from enum import Enum
from types import SimpleNamespace
from typing import Any

from adapterbench.engines.transformers.arms.base import Base
from adapterbench.engines.transformers.arms.limits import beyond_limits
from adapterbench.engines.transformers.arms.registry import (
    config_class_of,
    has_method,
    is_prompt_learning,
)
from adapterbench.engines.transformers.arms.targets import unmatched_targets
from adapterbench.engines.transformers.tensors import text_config
from adapterbench.errors import InputError, raise_all, show, suggest
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.methods import INITS_THAT_NEED_DATA
from adapterbench.schema.events import Note, Report
from adapterbench.settings.config import BenchmarkConfig

_DERIVED_FROM_BASE = ("token_dim", "num_layers", "num_attention_heads")
_EMPTY: tuple[Any, ...] = (None, False, "", [], {})
# These would point PEFT at another model, or at files, on the word of the config alone.
_REPLACED = ("base_model_name_or_path", "revision", "auto_mapping", "runtime_config")
_IGNORED_IN_HINTS = {"class", "typing", "Optional", "Union", "None", "NoneType"}

Errors = Iterator[InputError]


def build_config(
    spec: AdapterSpec, extras: dict[str, Any], model: Any, base: Base, report: Report
) -> Any:
    """Checks the adapter's fields against `model`. Returns PEFT's config, with `extras` added."""
    config_class = config_class_of(spec.method)
    values = _known_values(spec, config_class, report) | extras
    raise_all(
        [
            *_unknown_overrides(spec, config_class),
            *_wrong_task(spec, base.peft_task_types, config_class),
            *_wrong_types(spec, config_class, values),
            *_unsupported(spec, values),
            *unmatched_targets(spec, model, report),
            *beyond_limits(spec, model),
        ]
    )
    values["task_type"] = base.peft_task_type(values.get("task_type"))
    # Prompt encoders are thrown away on saving, so what is deployed is their table of outputs.
    # The other methods are built trainable, to learn which parameters those are.
    from_words = spec.quirks.starts_from_words and not spec.weights
    deployed = not (from_words or base.experiment.trains)
    values["inference_mode"] = is_prompt_learning(config_class) and deployed
    if "tokenizer_name_or_path" in {field.name for field in dataclasses.fields(config_class)}:
        values["tokenizer_name_or_path"] = base.experiment.model
    if str(values.get("init_lora_weights")).lower() == "eva":
        # EVA leaves the base alone, so trained weights replace all that it did.
        values["init_lora_weights"] = True
    if is_prompt_learning(config_class):
        _forget_other_base(spec, values, text_config(model), report)
    return config_class(**values)


def plain(value: Any) -> Any:
    """Returns a value as plain JSON data, with sets sorted so that it is repeatable."""
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, set):
        return [plain(item) for item in sorted(value)]
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Enum):
        return value.value
    return value if isinstance(value, str | int | float | None) else str(value)


def recorded(config: Any, spec: AdapterSpec, model_id: str) -> dict[str, Any]:
    """Returns the config as it was used, in plain and repeatable JSON."""
    values = dict(plain(config.to_dict())) | {"base_model_name_or_path": model_id}
    if values.get("tokenizer_name_or_path"):
        values["tokenizer_name_or_path"] = model_id
    if values.get("adapters"):
        fresh_experts = dict.fromkeys(values["adapters"], "fresh")
        values["adapters"] = spec.config.get("adapters") or fresh_experts
    return values


def field_defaults(method: str) -> dict[str, Any] | None:
    """Returns the defaults of the fields that an experiment can set.

    Returns None if this PEFT lacks the method.
    """
    if not has_method(method):
        return None
    return {
        field.name: field.default_factory() if callable(field.default_factory) else field.default
        for field in dataclasses.fields(config_class_of(method))
        if field.name not in (*_REPLACED, "peft_version")
    }


def _known_values(spec: AdapterSpec, config_class: Any, report: Report) -> dict[str, Any]:
    """Returns the values that this PEFT's config takes, and warns of unknown ones."""
    known = {field.name: field for field in dataclasses.fields(config_class)}
    for key, value in spec.config.items():
        if key not in {*known, *_REPLACED, *spec.overridden} and value not in _EMPTY:
            hint = suggest(key, known, "It may come from another version of PEFT.")
            report(Note(f"{spec.source}: {key}: unknown to this PEFT, and ignored. {hint}"))
    usable = {name for name, field in known.items() if field.init} - set(_REPLACED)
    return {key: value for key, value in spec.config.items() if key in usable}


def _unknown_overrides(spec: AdapterSpec, config_class: Any) -> Errors:
    """Yields an error for each field on the command line that the method lacks.

    A file may come from another PEFT, but a field on the command line is meant for this one.
    """
    known = [field.name for field in dataclasses.fields(config_class)]
    for key in sorted(spec.overridden.keys() - set(known)):
        hint = suggest(
            key, [*known, *BenchmarkConfig.model_fields], f"Its fields are {', '.join(known)}."
        )
        yield spec.error(key, f"{spec.method} has no such field. {hint}")


def _wrong_task(spec: AdapterSpec, fit: Sequence[str | None], config_class: Any) -> Errors:
    given = spec.config.get("task_type")
    if is_prompt_learning(config_class) and fit[0] is None:
        yield spec.error("peft_type", "this method adds tokens, and this model takes none.")
    elif given not in (None, *fit):
        fitting = " or ".join(map(show, dict.fromkeys([*fit, None])))
        yield spec.error("task_type", f"{show(given)} does not fit the task. Use {fitting}.")


def _wrong_types(spec: AdapterSpec, config_class: Any, values: dict[str, Any]) -> Errors:
    """Yields an error for each boolean or number field whose value has another type.

    PEFT checks few types: "use_dora": "false" would switch DoRA on. The hints are read as text,
    since one that does not resolve would hide all the others.
    """
    for field in dataclasses.fields(config_class):
        kinds = set(re.findall(r"\w+", str(field.type))) - _IGNORED_IN_HINTS
        value = values.get(field.name)
        if value is None:
            continue
        if kinds == {"bool"} and not isinstance(value, bool):
            yield spec.error(field.name, f"{show(value)} is not valid: use true or false.")
        if kinds <= {"int", "float"} and type(value) not in (int, float):
            yield spec.error(field.name, f"{show(value)} is not valid: use a number.")


def _unsupported(spec: AdapterSpec, values: dict[str, Any]) -> Errors:
    method = str(values.get("init_lora_weights"))
    is_trained_eva = spec.weights is not None and method.lower() == "eva"
    if method.lower() in INITS_THAT_NEED_DATA and not is_trained_eva:
        yield spec.error(
            "init_lora_weights",
            f"{show(method)} needs a pass over training data first. Use true, which costs the "
            "same at inference, or bring the adapter converted to a plain LoRA.",
        )
    if values.get("arrow_config"):
        yield spec.error("arrow_config", "Arrow routes between several adapters. Measure one.")
    if values.get("shadow_model") not in (None, "mirror"):
        yield spec.error("shadow_model", 'an experiment may not load a second model. Use "mirror".')


def _forget_other_base(
    spec: AdapterSpec, values: dict[str, Any], base: Any, report: Report
) -> None:
    """Removes the base's shape from a prompt-learning config, so that PEFT derives it again.

    A saved config carries the shape of the base that it was made for. Trained weights keep that
    shape, and are refused if it is not this base's.
    """
    given = {key: values[key] for key in _DERIVED_FROM_BASE if key in values}
    try:
        # Before PEFT knew of grouped attention, it derived a prefix's shape as it does a prompt's.
        shapes = [_derived_shape(method, base) for method in (spec.method, "PROMPT_TUNING")]
    except ValueError:
        return
    stale = [
        f"{key}={value}"
        for key, value in given.items()
        if value not in (None, *(shape[key] for shape in shapes))
    ]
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


def _derived_shape(method: str, base: Any) -> dict[str, Any]:
    """Returns the shape that PEFT derives from a base. Raises ValueError if it must be told."""
    from peft.utils.other import _prepare_prompt_learning_config

    blank: Any = SimpleNamespace(peft_type=method, **dict.fromkeys(_DERIVED_FROM_BASE))
    blank.num_layers = getattr(base, "num_hidden_layers", None)
    return dict(vars(_prepare_prompt_learning_config(blank, base.to_dict())))
