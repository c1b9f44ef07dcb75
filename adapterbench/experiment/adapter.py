"""Reads an adapter's files, and checks all that can be checked without PEFT."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from adapterbench.errors import InputError, raise_all, show, suggest
from adapterbench.experiment.methods import FURTHER_METHODS, Quirks, known_methods, quirks_of
from adapterbench.experiment.paths import require_files_inside, require_inside
from adapterbench.experiment.suite import ADAPTER_FILE
from adapterbench.experiment.weight_files import (
    SAFETENSORS,
    WEIGHT_FILES,
    diffusion_loras,
    weight_files,
)
from adapterbench.files import label
from adapterbench.jsonfile import read_object, whole
from adapterbench.settings.layers import Layer, merge

TOKENIZER_CONFIG = "tokenizer_config.json"
GENERATION_CONFIG = "generation_config.json"

NOT_OF_THE_ADAPTER = ("peft_version", "base_model_name_or_path", "inference_mode")
"""The fields of an adapter's config that are ignored when two adapters are compared."""
MATCHED_LISTS = ("target_modules", "modules_to_save", "target_parameters", "exclude_modules")
"""The fields whose entries are matched against the names of the base's modules or parameters."""
MODULE_PATTERNS = ("rank_pattern", "alpha_pattern")
_MAX_SIZE = 2**20
_SIZE_FIELDS = ("r", "num_virtual_tokens", "adapter_len", "adapter_layers")
# PEFT would import a module, unpickle a file or load a model that these fields name.
_UNSAFE_FIELDS = {
    "megatron_config": "makes PEFT import the module that megatron_core names",
    "prompt_tuning_init_state_dict_path": "makes PEFT unpickle a file",
    "tokenizer_kwargs": "can make PEFT run a tokenizer's remote code",
}


@dataclass(frozen=True)
class AdapterSpec:
    """An adapter's config, and where its weights are."""

    source: str
    """The name of the config's file, for messages."""
    config: dict[str, Any]
    weights: Path | None
    revision: str | None = None
    """The commit, for an adapter from the hub."""
    experts: tuple["AdapterSpec", ...] = ()
    """The LoRAs that an X-LoRA routes between."""
    overridden: Mapping[str, str] = field(default_factory=dict)
    """For each field that does not come from the file, the option that gave it."""
    single_file: bool = False
    """Whether `weights` is a diffusion LoRA in one file, as people share it. diffusers reads it."""
    unread: tuple[Path, ...] = ()
    """The other weight files in the adapter's folder, which are not loaded."""
    in_memory: Any = field(default=None, compare=False)
    """The PEFT model itself, where there is no folder."""

    @property
    def method(self) -> str:
        return str(self.config["peft_type"])

    @property
    def quirks(self) -> Quirks:
        return quirks_of(self.method)

    @property
    def trained(self) -> bool:
        return bool(self.weights or self.experts) or self.in_memory is not None

    @property
    def trained_class(self) -> str:
        """The class name of the base model, which PEFT records where there is no task_type."""
        mapping = self.config.get("auto_mapping")
        return str(mapping.get("base_model_class", "")) if isinstance(mapping, dict) else ""

    @property
    def weights_at_hand(self) -> bool:
        """Whether the weights are on disk. `check` does not download those of a hub adapter."""
        return bool(self.weights and self.weights.exists())

    @property
    def tokenizer_folder(self) -> Path | None:
        """The adapter's folder, if it holds a tokenizer.

        A trainer saves the tokenizer beside the weights, with any new tokens and chat template.
        """
        if self.single_file or not self.weights:
            return None
        folder = self.weights.parent
        return folder if (folder / TOKENIZER_CONFIG).exists() else None

    def error(self, key: str, problem: str) -> InputError:
        """Returns an error about a field, which names the option or the file that gave it."""
        if option := self.overridden.get(key):
            return InputError(f"{option}: adapter.{key}: {problem}")
        return InputError(f"{self.source}: {key}: {problem}")


def read_adapter(
    folder: Path, roots: Sequence[Path] = (), overrides: Sequence[Layer] = ()
) -> AdapterSpec:
    """Reads and checks the adapter in `folder`, which may also be a diffusion LoRA's file.

    If there are any `roots`, links must stay inside them.
    """
    spec = _read_one(folder, roots, overrides)
    return replace(spec, experts=_experts(spec, folder, roots))


def _read_one(folder: Path, roots: Sequence[Path], overrides: Sequence[Layer] = ()) -> AdapterSpec:
    """Reads an adapter without its X-LoRA experts."""
    if roots and folder.is_dir():
        require_files_inside(folder, roots)
    path = folder / ADAPTER_FILE
    config = {"peft_type": "LORA"}
    weights = next((folder / name for name in WEIGHT_FILES if (folder / name).exists()), None)
    single = None if weights else _only_diffusion_lora(folder)
    if single and not os.path.lexists(path):
        path = single
    else:
        config = {key: value for key, value in read_object(path).items() if not key.startswith("_")}
    saved_rank = config.get("r")
    for layer in overrides:
        config = merge(config, layer.values)
    spec = AdapterSpec(
        source=label(path),
        config=config,
        weights=weights or single,
        overridden={key: layer.source for layer in overrides for key in layer.values},
        single_file=bool(single),
        unread=tuple(file for file in weight_files(folder) if file not in (weights, single)),
    )
    config["peft_type"] = _method(spec)
    if weights and saved_rank not in (None, config.get("r")):
        raise spec.error(
            "r",
            f"the trained weights have rank {saved_rank}. To time another rank, make a fresh "
            f"adapter: new METHOD/NAME --from {label(folder)} r={config.get('r')}",
        )
    raise_all([*_bad_module_lists(spec), *_bad_values(spec)])
    return spec


def _only_diffusion_lora(folder: Path) -> Path | None:
    files = diffusion_loras(folder)
    if len(files) > 1:
        raise InputError(
            f"{label(folder)}: holds several LoRAs, such as {files[0].name} and {files[1].name}. "
            "Give the path of one."
        )
    return files[0] if files else None


def holds_adapter(path: Path) -> bool:
    return os.path.lexists(path / ADAPTER_FILE) or bool(diffusion_loras(path))


def unread_weights(spec: AdapterSpec, model: str, gguf_model: Path | None) -> Iterator[str]:
    """Yields a warning for each weight file in the adapter's folder that is not loaded.

    Raises `InputError` if a fresh adapter would be timed in place of those weights.
    """
    for file in spec.unread:
        if file == gguf_model:
            continue
        in_base_folder = os.path.realpath(file.parent) == os.path.realpath(model)
        if in_base_folder and "adapter" not in file.name:
            continue
        if not spec.weights and file.suffix == ".gguf":
            raise InputError(
                f"{label(file)}: these weights would be ignored. Name them in gguf_adapter or "
                'gguf_model, with engine "llama.cpp".'
            )
        if not spec.weights:
            safetensors_name, bin_name = WEIGHT_FILES
            name = safetensors_name if SAFETENSORS in file.name else bin_name
            raise InputError(
                f"{label(file)}: these weights would be ignored. Rename them to {name} if they "
                "are the adapter's alone. If they hold the base too, load them and save the "
                "adapter with save_pretrained."
            )
        yield f"{label(file)} is not read. The adapter's weights are those in {spec.weights.name}."


def _experts(spec: AdapterSpec, folder: Path, roots: Sequence[Path]) -> tuple[AdapterSpec, ...]:
    """Reads X-LoRA's expert adapters. Their paths start at its folder or at the suite root."""
    given = spec.config.get("adapters") if spec.quirks.has_experts else None
    if not given:
        return ()
    if not isinstance(given, dict):
        raise spec.error("adapters", f'{show(given)} is not valid: use {{"name": "folder"}}.')
    experts = []
    for name, path in given.items():
        places = [start / str(path) for start in (folder, *(roots or [Path.cwd()]))]
        place = next((p for p in places if os.path.isfile(p / ADAPTER_FILE)), None)
        if place:
            require_inside(place, roots or [folder, Path.cwd()], f"{spec.source}: adapters.{name}")
            experts.append(_read_one(place, roots))
        if not (place and experts[-1].weights and experts[-1].method == "LORA"):
            raise spec.error(
                f"adapters.{name}",
                f"{show(path)} is not a folder with a trained LoRA. Copy it into this one, or "
                "remove adapters to get fresh experts.",
            )
    return tuple(experts)


def _method(spec: AdapterSpec) -> str:
    """Returns `peft_type` as PEFT spells it. Raises `InputError` if it names no known method."""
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
    if known_methods() and method not in known_methods() | FURTHER_METHODS.get():
        hint = suggest(method, known_methods(), f"Use one of {', '.join(sorted(known_methods()))}.")
        raise spec.error("peft_type", f"{show(given)} is no method of the installed PEFT. {hint}")
    return method


def _bad_module_lists(spec: AdapterSpec) -> Iterator[InputError]:
    for key in (*MATCHED_LISTS, "feedforward_modules"):
        value = spec.config.get(key)
        if isinstance(value, str):
            yield from _bad_regex(spec, key, value, "Or give a list of names.")
        elif value is None:
            continue
        elif not isinstance(value, list) or not all(isinstance(name, str) for name in value):
            yield spec.error(key, f'{show(value)} is not a list of names, like ["q_proj"].')
        elif regex := next((name for name in value if re.search(r"[*+?|^$\\(\[]", name)), None):
            yield spec.error(
                key,
                f"{show(regex)} is a regex, and PEFT reads a list's entries as plain names. "
                f'Give a regex as a plain string: "{key}": {show(regex)}.',
            )
    for key in MODULE_PATTERNS:
        value = spec.config.get(key)
        if not isinstance(value, dict | None):
            yield spec.error(key, f'{show(value)} is not valid: use {{"q_proj": 16}}.')
            continue
        for pattern in value or ():
            yield from _bad_regex(spec, key, pattern, "Or give a module's name.")


def _bad_regex(spec: AdapterSpec, key: str, pattern: str, other_way: str) -> Iterator[InputError]:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        yield spec.error(key, f"{show(pattern)} is not a valid regex: {error}. {other_way}")


def _bad_values(spec: AdapterSpec) -> Iterator[InputError]:
    """Yields an error for each bad or missing value. It also turns a size such as 8.0 into 8."""
    lowest = 0 if spec.quirks.rank_may_be_zero else 1
    for key in _SIZE_FIELDS:
        if spec.config.get(key) is not None:
            value = spec.config[key] = whole(spec.config[key])
            if type(value) is not int or not lowest <= value <= _MAX_SIZE:
                fix = f"use a whole number from {lowest} to {_MAX_SIZE:,}"
                yield spec.error(key, f"{show(value)} is not valid: {fix}.")
    for key, example in spec.quirks.required.items():
        given = spec.config.get(key)
        # A size of 0 is not missing. It was judged above.
        is_missing = given in (None, [], "") if key in _SIZE_FIELDS else not given
        if is_missing:
            yield spec.error(key, f'missing. Add it, such as "{key}": {show(example)}.')
    for key, value in spec.config.items():
        if key.endswith("dropout") and isinstance(value, int | float) and not 0 <= value <= 1:
            yield spec.error(key, f"{value} is not valid: use a probability from 0 to 1.")
        if value and key in _UNSAFE_FIELDS:
            problem = f"{_UNSAFE_FIELDS[key]}, which an experiment may not do. Remove the field."
            yield spec.error(key, problem)
