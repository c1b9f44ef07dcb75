"""Reads an adapter's files, and checks all that can be checked without PEFT."""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from adapterbench.errors import InputError, show, suggest
from adapterbench.experiment.jsonfile import label, read_object
from adapterbench.experiment.suite import ADAPTER_FILE, require_inside

WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
TOKENIZER_CONFIG = "tokenizer_config.json"
MODULE_LISTS = (
    "target_modules",
    "exclude_modules",
    "modules_to_save",
    "feedforward_modules",
    "target_parameters",
)
MODULE_PATTERNS = ("rank_pattern", "alpha_pattern")
_POSITIVE = ("r", "num_virtual_tokens", "adapter_len", "adapter_layers")
_ADD_TOKENS = ("PROMPT_TUNING", "MULTITASK_PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING", "CARTRIDGE")
# PEFT has no default for these. Each comes with an example.
_REQUIRED: dict[str, dict[str, object]] = {
    **{method: {"num_virtual_tokens": 20} for method in _ADD_TOKENS},
    "ADAPTION_PROMPT": {"adapter_len": 10, "adapter_layers": 2},
    "ADALORA": {"total_step": 1000},
    "TRAINABLE_TOKENS": {"token_indices": [0, 1]},
}
# These methods take r=0 to mean that another field sets the size.
_RANK_MAY_BE_ZERO = ("OFT", "SUPERTUNING")
# PEFT would import a module, unpickle a file or load a model that these fields name.
_UNSAFE = {
    "megatron_config": "makes PEFT import the module that megatron_core names",
    "prompt_tuning_init_state_dict_path": "makes PEFT unpickle a file",
    "tokenizer_kwargs": "can make PEFT run a tokenizer's remote code",
}


@dataclass(frozen=True)
class AdapterSpec:
    source: str
    config: dict[str, Any]
    weights: Path | None
    revision: str | None = None
    """The commit, for an adapter from the hub."""
    experts: tuple["AdapterSpec", ...] = ()

    @property
    def tokenizer_folder(self) -> Path | None:
        """A trainer saves the tokenizer beside the weights, with any new tokens and template."""
        folder = self.weights and self.weights.parent
        return folder if folder and (folder / TOKENIZER_CONFIG).exists() else None

    def error(self, field: str, problem: str) -> InputError:
        return InputError(f"{self.source}: {field}: {problem}")


def read_adapter(folder: Path, roots: Sequence[Path] = ()) -> AdapterSpec:
    """Links in the folder must stay inside `roots`, if there are any."""
    spec = _read_one(folder, roots)
    return replace(spec, experts=_experts(spec, folder, roots))


def _read_one(folder: Path, roots: Sequence[Path]) -> AdapterSpec:
    for entry in folder.iterdir() if roots else ():
        if not entry.is_dir():
            require_inside(entry, roots, label(entry))
    path = folder / ADAPTER_FILE
    config = {key: value for key, value in read_object(path).items() if not key.startswith("_")}
    weights = next((folder / name for name in WEIGHT_FILES if (folder / name).exists()), None)
    spec = AdapterSpec(label(path), config, weights)
    config["peft_type"] = _method(spec)
    if not weights and (stray := sorted(folder.glob("adapter*.safetensors*"))):
        raise InputError(
            f"{label(stray[0])}: these weights would be ignored. Rename them to {WEIGHT_FILES[0]}."
        )
    _check_module_lists(spec)
    _check_values(spec)
    for field, danger in _UNSAFE.items():
        if config.get(field):
            raise spec.error(field, f"{danger}, which an experiment may not do. Remove the field.")
    return spec


def _experts(spec: AdapterSpec, folder: Path, roots: Sequence[Path]) -> tuple[AdapterSpec, ...]:
    """X-LoRA's adapters, by a path from its folder or from the suite root."""
    given = spec.config.get("adapters") if spec.config["peft_type"] == "XLORA" else None
    if not isinstance(given or {}, dict):
        raise spec.error("adapters", f'{show(given)} is not valid: use {{"name": "folder"}}.')
    experts = []
    for name, path in (given or {}).items():
        places = [start / str(path) for start in (folder, *(roots or [Path.cwd()]))]
        place = next((p for p in places if (p / ADAPTER_FILE).is_file()), None)
        if place:
            require_inside(place, roots or [folder, Path.cwd()], f"{spec.source}: adapters.{name}")
            experts.append(_read_one(place, roots))
        if not (place and experts[-1].weights and experts[-1].config["peft_type"] == "LORA"):
            raise spec.error(
                f"adapters.{name}",
                f"{show(path)} is not a folder with a trained LoRA. Copy it into this one, or "
                "remove adapters to get fresh experts.",
            )
    return tuple(experts)


@cache
def known_methods() -> frozenset[str]:
    """The members of `peft.PeftType`, read from its source since importing PEFT imports torch."""
    try:
        package = find_spec("peft")
        source = Path(str(package and package.origin)).parent / "utils" / "peft_types.py"
        classes = [n for n in ast.parse(source.read_bytes()).body if isinstance(n, ast.ClassDef)]
    except (OSError, SyntaxError):
        return frozenset()
    members = (line for node in classes if node.name == "PeftType" for line in node.body)
    return frozenset(ast.unparse(m.targets[0]) for m in members if isinstance(m, ast.Assign))


def _method(spec: AdapterSpec) -> str:
    given = spec.config.get("peft_type")
    if given is None and spec.config.keys() & {"fine_tune_type", "lora_parameters"}:
        raise InputError(
            f"{spec.source}: this is an MLX adapter, not a PEFT one. Convert it to PEFT's format."
        )
    if not isinstance(given, str):
        problem = "missing" if given is None else f"{show(given)} is not a name"
        raise spec.error("peft_type", f'{problem}. Name the method, such as "peft_type": "LORA".')
    method = given.strip().upper().replace("-", "_")
    if method == "DORA":
        raise spec.error("peft_type", 'DoRA is written as "LORA" with "use_dora": true.')
    if known_methods() and method not in known_methods():
        hint = suggest(method, known_methods(), f"Use one of {', '.join(sorted(known_methods()))}.")
        raise spec.error("peft_type", f"{show(given)} is no method of the installed PEFT. {hint}")
    return method


def _check_module_lists(spec: AdapterSpec) -> None:
    for field in MODULE_LISTS:
        value = spec.config.get(field)
        if isinstance(value, str):
            try:
                re.compile(value)
            except re.error as error:
                raise spec.error(
                    field, f"{show(value)} is not a valid regex: {error}. Or give a list of names."
                ) from None
        elif value is not None:
            if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
                raise spec.error(field, f'{show(value)} is not a list of names, like ["q_proj"].')
            if regex := next((name for name in value if re.search(r"[*+?|^$\\(\[]", name)), None):
                raise spec.error(
                    field,
                    f"{show(regex)} is a regex, and PEFT reads a list's entries as plain names. "
                    f'Give a regex as a plain string: "{field}": {show(regex)}.',
                )


def _check_values(spec: AdapterSpec) -> None:
    for field in _POSITIVE:
        value = spec.config.get(field)
        if isinstance(value, float) and value.is_integer():
            value = spec.config[field] = int(value)
        lowest = 0 if spec.config["peft_type"] in _RANK_MAY_BE_ZERO else 1
        if value is not None and (type(value) is not int or value < lowest):
            raise spec.error(field, f"{show(value)} is not valid: use a whole number above 0.")
    for field, example in _REQUIRED.get(spec.config["peft_type"], {}).items():
        if not spec.config.get(field):
            raise spec.error(field, f'missing. Add it, such as "{field}": {show(example)}.')
    for field, value in spec.config.items():
        if field.endswith("dropout") and isinstance(value, int | float) and not 0 <= value <= 1:
            raise spec.error(field, f"{value} is not valid: use a probability from 0 to 1.")
        if field in MODULE_PATTERNS and not isinstance(value, dict | None):
            raise spec.error(field, f'{show(value)} is not valid: use {{"q_proj": 16}}.')
