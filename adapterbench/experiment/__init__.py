"""A folder becomes a validated `Experiment`. Nothing here imports torch."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from adapterbench.errors import InputError, show, suggest
from adapterbench.experiment.adapter import AdapterSpec, read_adapter
from adapterbench.experiment.jsonfile import label, read_object
from adapterbench.experiment.layers import DEFAULTS_FILE, Layer, origin, packaged_defaults
from adapterbench.experiment.prompts import LENGTH_CATEGORIES, PromptSet
from adapterbench.experiment.settings import BenchmarkConfig
from adapterbench.experiment.sources import Sources
from adapterbench.experiment.suite import (
    ADAPTER_FILE,
    PARAMS_FILE,
    experiment_name,
    find_experiments,
    require_inside,
    suite_root,
)


@dataclass(frozen=True)
class Experiment:
    name: str
    root: Path
    settings: BenchmarkConfig
    layers: Sequence[Layer]
    model: str
    """What to load: a hub id, or the absolute path of a folder."""
    prompts: PromptSet
    adapter: AdapterSpec | None
    warnings: Sequence[str] = ()
    trust_remote_code: bool = False

    @property
    def overridden(self) -> bool:
        return any(layer.folder is None for layer in self.layers)

    def chose(self, key: str) -> bool:
        """Whether a setting differs from the packaged default."""
        return bool(getattr(self.settings, key) != self.layers[0].values[key])

    def error(self, key: str, problem: str) -> InputError:
        """Blames a setting, in the file that gave it."""
        return InputError(f"{origin(self.layers, *key.split('.')).source}: {key}: {problem}")


def load_experiment(
    folder: Path, overrides: Sequence[Layer] = (), trust_remote_code: bool = False
) -> Experiment:
    root = suite_root(folder)
    require_inside(folder / PARAMS_FILE, [root, folder], label(folder / PARAMS_FILE))
    _refuse_misnamed_params(folder)
    suite, own = _file_layer(root / DEFAULTS_FILE), [*_file_layer(folder / PARAMS_FILE), *overrides]
    sources = _sources(root, [*suite, *own])
    adapter, warnings = _choose_adapter(folder, sources)
    if not any("model_id" in layer.values for layer in own):
        sources = _sources(root, [*suite, *_trained_base(adapter), *own])
    return _assemble(experiment_name(folder), sources, adapter, warnings, trust_remote_code)


def load_one(
    path: str | os.PathLike[str], overrides: Sequence[Layer] = (), trust_remote_code: bool = False
) -> Experiment:
    folders = find_experiments([path])
    if len(folders) > 1:
        raise InputError(f"{path}: holds {len(folders)} experiments. Name one of their folders.")
    return load_experiment(folders[0], overrides, trust_remote_code)


def load_defaults(overrides: Sequence[Layer] = (), trust_remote_code: bool = False) -> Experiment:
    """The working directory's default settings, with no adapter."""
    sources = _sources(Path.cwd(), [*_file_layer(Path.cwd() / DEFAULTS_FILE), *overrides])
    return _assemble("defaults", sources, None, [], trust_remote_code)


def _sources(root: Path, layers: list[Layer]) -> Sources:
    return Sources(BenchmarkConfig.from_layers(*layers), [packaged_defaults(), *layers], root)


def _assemble(
    name: str, sources: Sources, adapter: AdapterSpec | None, warnings: list[str], trust: bool
) -> Experiment:
    settings, model = sources.settings, sources.model()
    prompts, about_prompts = sources.prompts()
    by_length = settings.dataset and not settings.dataset.category_column
    _check_categories(sources, LENGTH_CATEGORIES if by_length else prompts)
    notes = [*warnings, *about_prompts]
    return Experiment(
        name, sources.root, settings, sources.layers, model, prompts, adapter, notes, trust
    )


def _choose_adapter(folder: Path, sources: Sources) -> tuple[AdapterSpec | None, list[str]]:
    file = folder / ADAPTER_FILE
    has_own = os.path.lexists(file)
    if adapter_id := sources.settings.adapter_id:
        return sources.adapter(adapter_id), [f"adapter_id replaces {label(file)}."] * has_own
    if has_own:
        return read_adapter(folder, [sources.root, folder]), []
    if set(sources.settings.arms) <= {"adapter", "merged"}:
        raise InputError(
            f"{label(folder)}: no {ADAPTER_FILE}. Add one, set adapter_id, or compare "
            'quantization alone with "arms": ["unquantized"].'
        )
    return None, []


def _check_categories(sources: Sources, categories: Iterable[str]) -> None:
    layers, known = sources.layers, list(categories)
    giver = origin(layers, "dataset" if sources.settings.dataset else "prompts_file")
    for category in sources.settings.category_generation_params.keys() - set(known):
        layer = origin(layers, "category_generation_params", category)
        # A suite's defaults may well name categories that one experiment's own prompts lack.
        if layer.folder != sources.root or layers.index(layer) >= layers.index(giver):
            hint = suggest(category, known, f"The categories are {show(known)}.")
            raise InputError(
                f"{layer.source}: category_generation_params.{category}: "
                f"the prompts have no such category. {hint}"
            )


def _file_layer(path: Path) -> list[Layer]:
    return [Layer(label(path), read_object(path), path.parent)] if os.path.lexists(path) else []


def _trained_base(adapter: AdapterSpec | None) -> list[Layer]:
    """Trained weights only fit the base that they were trained on."""
    if not (adapter and adapter.weights and adapter.config.get("base_model_name_or_path")):
        return []
    config = adapter.config
    values = {"model_id": config["base_model_name_or_path"], "revision": config.get("revision")}
    return [Layer(f"{adapter.source} (base_model_name_or_path)", values, adapter.weights.parent)]


def _refuse_misnamed_params(folder: Path) -> None:
    """A settings file under a near name would be ignored, and the defaults measured instead."""
    if (folder / PARAMS_FILE).exists():
        return
    for path in folder.iterdir():
        if re.fullmatch(r"benchmarks?[_ -]?param\w*\.json(\.txt)?", path.name, re.IGNORECASE):
            raise InputError(f"{label(path)}: this would be ignored. Rename it to {PARAMS_FILE}.")
