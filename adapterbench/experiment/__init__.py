"""A folder becomes a validated `Experiment`. Nothing here imports torch."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from adapterbench.errors import InputError, show, suggest
from adapterbench.experiment.adapter import WEIGHT_FILES, AdapterSpec, read_adapter
from adapterbench.experiment.jsonfile import label, read_object
from adapterbench.experiment.layers import DEFAULTS_FILE, Layer, origin, packaged_defaults
from adapterbench.experiment.prompts import DEFAULT_PROMPTS, read_prompts
from adapterbench.experiment.settings import BenchmarkConfig
from adapterbench.experiment.suite import (
    ADAPTER_FILE,
    PARAMS_FILE,
    absolute,
    experiment_name,
    find_experiments,
    require_inside,
    suite_root,
)

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


@dataclass(frozen=True)
class Experiment:
    name: str
    root: Path
    settings: BenchmarkConfig
    layers: Sequence[Layer]
    model: str
    """What to load: a hub id, or the absolute path of a folder."""
    prompts: dict[str, list[str]]
    adapter: AdapterSpec | None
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
    for name in (ADAPTER_FILE, PARAMS_FILE, *WEIGHT_FILES):
        require_inside(folder / name, [root, folder], label(folder / name))
    adapter = read_adapter(folder)
    layers = [
        *_file_layer(root / DEFAULTS_FILE),
        *_trained_base(adapter, folder),
        *_file_layer(folder / PARAMS_FILE),
        *overrides,
    ]
    _refuse_misnamed_params(folder)
    return _assemble(experiment_name(folder), root, layers, adapter, trust_remote_code)


def load_one(
    path: str | os.PathLike[str], overrides: Sequence[Layer] = (), trust_remote_code: bool = False
) -> Experiment:
    folders = find_experiments([path])
    if len(folders) > 1:
        raise InputError(f"{path}: holds {len(folders)} experiments. Name one of their folders.")
    return load_experiment(folders[0], overrides, trust_remote_code)


def load_defaults(overrides: Sequence[Layer] = (), trust_remote_code: bool = False) -> Experiment:
    """The working directory's default settings, with no adapter."""
    layers = [*_file_layer(Path.cwd() / DEFAULTS_FILE), *overrides]
    return _assemble("defaults", Path.cwd(), layers, None, trust_remote_code)


def _assemble(
    name: str, root: Path, layers: list[Layer], adapter: AdapterSpec | None, trust: bool
) -> Experiment:
    settings = BenchmarkConfig.from_layers(*layers)
    layers = [packaged_defaults(), *layers]
    prompts = read_prompts(_prompts_path(settings, layers, root))
    for category in settings.category_generation_params.keys() - prompts.keys():
        layer = origin(layers, "category_generation_params", category)
        # A suite's defaults may well name categories that one experiment's own prompts lack.
        if layer.folder != root or layers.index(layer) >= layers.index(
            origin(layers, "prompts_file")
        ):
            hint = suggest(category, prompts, f"The categories are {show(list(prompts))}.")
            raise InputError(
                f"{layer.source}: category_generation_params.{category}: "
                f"the prompts have no such category. {hint}"
            )
    model = _model_source(settings, layers, root)
    return Experiment(name, root, settings, layers, model, prompts, adapter, trust)


def _file_layer(path: Path) -> list[Layer]:
    return [Layer(label(path), read_object(path), path.parent)] if os.path.lexists(path) else []


def _trained_base(adapter: AdapterSpec, folder: Path) -> list[Layer]:
    """Trained weights only fit the base that they were trained on."""
    base = adapter.config.get("base_model_name_or_path")
    if not (adapter.weights and base):
        return []
    values = {"model_id": base, "revision": adapter.config.get("revision")}
    return [Layer(f"{adapter.source} (base_model_name_or_path)", values, folder)]


def _refuse_misnamed_params(folder: Path) -> None:
    """A settings file under a near name would be ignored, and the defaults measured instead."""
    if (folder / PARAMS_FILE).exists():
        return
    for path in folder.iterdir():
        if re.fullmatch(r"benchmarks?[_ -]?param\w*\.json(\.txt)?", path.name, re.IGNORECASE):
            raise InputError(f"{label(path)}: this would be ignored. Rename it to {PARAMS_FILE}.")


def _locate(value: str, layer: Layer, root: Path) -> Path:
    """A relative path starts at the file that gives it, else at the suite root."""
    value = os.path.expanduser(value.replace("\\", "/"))
    places = [absolute(start / value) for start in (layer.folder or Path.cwd(), root)]
    return next((place for place in places if os.path.exists(place)), places[0])


def _prompts_path(settings: BenchmarkConfig, layers: list[Layer], root: Path) -> Path:
    if settings.prompts_file is None:
        return DEFAULT_PROMPTS
    layer = origin(layers, "prompts_file")
    path = _locate(settings.prompts_file, layer, root)
    place = f"{layer.source}: prompts_file: {show(settings.prompts_file)}"
    if layer.folder:
        require_inside(path, [root, layer.folder], place)
    if not os.path.exists(path):
        raise InputError(f"{place}: no such file. Give a path from that folder or the suite root.")
    return path


def _model_source(settings: BenchmarkConfig, layers: list[Layer], root: Path) -> str:
    layer = origin(layers, "model_id")
    path = _locate(settings.model_id, layer, root)
    place = f"{layer.source}: model_id: {show(settings.model_id, 200)}"
    if os.path.isfile(path / "config.json"):
        return str(path)
    if os.path.isdir(path):
        raise InputError(f"{place} has no config.json. Give a folder made by save_pretrained.")
    if not _HUB_ID.fullmatch(settings.model_id):
        raise InputError(f'{place} is neither a folder nor a hub id of the form "owner/name".')
    return settings.model_id
