"""Puts an experiment together from its settings, adapter and prompts."""

import os
import re
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from adapterbench.data.prompts import LENGTH_CATEGORIES, Inputs, PromptSet, length_category
from adapterbench.errors import InputError, noting, show, suggest
from adapterbench.experiment.adapter import AdapterSpec, holds_adapter, read_adapter, unread_weights
from adapterbench.experiment.arms import needs_an_adapter
from adapterbench.experiment.engine import check_engine, engine_named
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.implied import trained_base
from adapterbench.experiment.method_comparison import training_layers
from adapterbench.experiment.paths import require_inside, require_results_inside
from adapterbench.experiment.sources import Sources
from adapterbench.experiment.suite import (
    ADAPTER_FILE,
    PARAMS_FILE,
    SUITE_PROMPTS,
    current_suite,
    experiment_name,
    find_experiments,
    suite_root,
)
from adapterbench.files import MIB, label
from adapterbench.jsonfile import read_object
from adapterbench.settings.config import BenchmarkConfig
from adapterbench.settings.layers import (
    DEFAULTS_FILE,
    Layer,
    origin,
    packaged_defaults,
    split_overrides,
)


def load_experiment(
    folder: Path,
    overrides: Sequence[Layer] = (),
    trust_remote_code: bool = False,
    home: Path | None = None,
) -> Experiment:
    """Returns a folder's experiment, or raises one `InputError` that lists all its problems."""
    experiment, problems = inspect_folder(
        folder, overrides, trust_remote_code, fetch=True, home=home
    )
    return _require_valid(experiment, problems)


def inspect_folder(
    folder: Path,
    overrides: Sequence[Layer],
    trust_remote_code: bool,
    fetch: bool,
    home: Path | None = None,
) -> tuple[Experiment | None, list[str]]:
    """Returns the experiment that the valid parts of a folder make, and every problem found.

    `fetch` says whether to download an adapter's weights and a data set's rows. `home` is where the
    folder belongs, if it was taken out of git into another place.
    """
    root = suite_root(home or folder)
    problems: list[str] = []
    suite: list[Layer] = []
    local: list[Layer] = []
    to_settings, to_adapter = split_overrides(overrides)
    with noting(problems):
        # The suite of the working directory is the user's own, so its links are trusted.
        if root != current_suite():
            require_results_inside(root)
            require_inside(root / DEFAULTS_FILE, [root], label(root / DEFAULTS_FILE))
        suite = [*training_layers(folder, root), *_suite_layers(root)]
    with noting(problems):
        require_inside(folder / PARAMS_FILE, [root, folder], label(folder / PARAMS_FILE))
        _refuse_misnamed_params(folder)
        local = _file_layer(folder / PARAMS_FILE)
    unreadable = bool(problems)
    local += to_settings
    sources = _valid_sources(root, [*suite, *local], problems)
    sources = replace(sources, fetch=fetch and not problems, home=home)

    adapter = None
    warnings: list[str] = []
    # Without the settings, there is no telling whether an adapter is missing.
    if not problems or holds_adapter(folder):
        with noting(problems):
            adapter, warnings = _choose_adapter(folder, sources, to_adapter)
    engine = engine_named(sources.settings.engine)
    # Implied settings overrule the suite's, but not the folder's own or the command line's.
    for imply in (trained_base, engine.implied_task):
        with noting(problems):
            implied, notes = imply(adapter, local, sources)
            suite = [*suite, *implied]
            warnings = [*warnings, *notes]
            if implied:
                sources = replace(_valid_sources(root, [*suite, *local], problems), home=home)
    sources = replace(sources, fetch=fetch and not problems)
    experiment = _assemble(experiment_name(folder), sources, problems)
    if unreadable or not experiment:
        return None, problems
    experiment = replace(experiment, adapter=adapter, folder=folder)
    with noting(problems):
        experiment = engine.prepare(experiment, sources)
    if adapter:
        with noting(problems):
            warnings += unread_weights(adapter, experiment.model, experiment.gguf_model)
    with noting(problems):
        warnings += check_engine(experiment)
    experiment = replace(experiment, warnings=[*warnings, *experiment.warnings])
    return replace(experiment, trust_remote_code=trust_remote_code), problems


def load_one(
    path: str | os.PathLike[str], overrides: Sequence[Layer] = (), trust_remote_code: bool = False
) -> Experiment:
    """Loads the experiment at or below a path. Raises `InputError` if there are several."""
    folders = find_experiments([path])
    if len(folders) > 1:
        raise InputError(f"{path}: holds {len(folders)} experiments. Name one of their folders.")
    return load_experiment(folders[0], overrides, trust_remote_code)


def load_for_transformers(
    path: str | os.PathLike[str], overrides: Sequence[Layer], trust_remote_code: bool
) -> Experiment:
    """Loads an experiment that PEFT must be able to run, whichever engine it names.

    The engine that it names stays in its settings, but that engine's limits are not applied.
    """
    # With a folder, the layer counts as no override.
    layer = Layer("the command", {"engine": "transformers"}, folder=Path(path))
    experiment = load_one(path, [*overrides, layer], trust_remote_code)
    layers = [each for each in experiment.layers if each.source != layer.source]
    named = BenchmarkConfig.from_layers(*layers[1:]).engine
    # A server is started or asked, so its timeout is not idle.
    warnings = [text for text in experiment.warnings if ": request_timeout_s: " not in text]
    return replace(experiment.changed(engine=named), layers=layers, warnings=warnings)


def load_defaults(overrides: Sequence[Layer] = (), trust_remote_code: bool = False) -> Experiment:
    """Returns an experiment with the current suite's default settings and no adapter."""
    problems: list[str] = []
    root = current_suite()
    sources = _sources(root, [*_suite_layers(root), *overrides])
    experiment = _require_valid(_assemble("defaults", sources, problems), problems)
    return replace(experiment, trust_remote_code=trust_remote_code)


def load_in_memory(
    name: str, adapter: AdapterSpec, layers: list[Layer], prompts: PromptSet | None
) -> Experiment:
    """Returns the experiment for a model that is already loaded. No folder's settings apply."""
    problems: list[str] = []
    sources = replace(_sources(Path.cwd(), layers), loaded=True, given_prompts=prompts)
    return replace(_require_valid(_assemble(name, sources, problems), problems), adapter=adapter)


def _require_valid(experiment: Experiment | None, problems: list[str]) -> Experiment:
    if problems or not experiment:
        raise InputError("\n".join(problems))
    return experiment


def _sources(root: Path, layers: list[Layer]) -> Sources:
    return Sources(BenchmarkConfig.from_layers(*layers), [packaged_defaults(), *layers], root)


def _valid_sources(root: Path, layers: list[Layer], problems: list[str]) -> Sources:
    """Returns the sources that the valid settings give.

    Bad settings are added to `problems` and left out, so that the rest can still be checked.
    """
    with noting(problems):
        return _sources(root, layers)
    valid: list[Layer] = []
    for layer in layers:
        for key, value in layer.values.items():
            with suppress(InputError):
                one_setting = replace(layer, values={key: value})
                BenchmarkConfig.from_layers(*valid, one_setting)
                valid.append(one_setting)
    return _sources(root, valid)


def _assemble(name: str, sources: Sources, problems: list[str]) -> Experiment | None:
    """Builds the experiment, with no adapter yet.

    Its prompts are empty if they were not fetched, or if they have a problem.
    """
    settings = sources.settings
    model = None
    warnings: list[str] = []
    inputs = Inputs({})
    with noting(problems):
        model = sources.model()
    attachments = {}
    started = time.perf_counter()
    with noting(problems):
        attachments = sources.attachments()
    with noting(problems):
        inputs = sources.prompts()
        warnings += inputs.warnings
        if settings.prompt_tokens:
            _check_categories(sources, [length_category(settings.prompt_tokens)])
        elif settings.dataset and not settings.dataset.category_column:
            _check_categories(sources, LENGTH_CATEGORIES)
        elif inputs.prompts:
            _check_categories(sources, inputs.prompts)
    general_text = None
    with noting(problems):
        general_text = sources.general_text()
    budget = settings.time_budget_s
    timeout = settings.timeout_s
    if budget and timeout and budget >= timeout:
        warnings.append(
            f"time_budget_s={budget:g} is not below timeout_s={timeout:g}, so a run that uses its "
            "budget is killed and fails. Raise timeout_s."
        )
    # A composed model cannot be looked at without its vision encoder.
    if model is None or (settings.compose and not attachments):
        return None
    return Experiment(
        name=name,
        root=sources.root,
        settings=settings,
        layers=sources.layers,
        model=model,
        prompts=inputs.prompts,
        adapter=None,
        warnings=warnings,
        attachments=attachments,
        examples=inputs.examples,
        unanswered=inputs.unanswered,
        answered_share=inputs.answered_share,
        data_file=inputs.file,
        general_text=general_text,
        loading=(time.perf_counter() - started, _peak_ram_so_far() / MIB),
    )


def _choose_adapter(
    folder: Path, sources: Sources, overrides: Sequence[Layer]
) -> tuple[AdapterSpec | None, list[str]]:
    """Returns the experiment's adapter, if any, and a warning for each source that it replaces."""
    if chosen := engine_named(sources.settings.engine).choose_adapter(folder, sources):
        return chosen
    if adapter_id := sources.settings.adapter_id:
        file = folder / ADAPTER_FILE
        replaced = [f"adapter_id replaces {label(file)}."] if os.path.lexists(file) else []
        return sources.adapter(adapter_id, overrides), replaced
    if holds_adapter(folder):
        return read_adapter(folder, [sources.root, folder], overrides), []
    if sources.settings.gguf_adapter:
        return None, []
    if overrides or all(map(needs_an_adapter, sources.settings.arms)):
        raise InputError(
            f"{label(folder)}: no {ADAPTER_FILE}. Add one, set adapter_id, or compare "
            'quantization alone with "arms": ["unquantized"].'
        )
    return None, []


def _check_categories(sources: Sources, categories: Iterable[str]) -> None:
    """Checks that `category_generation_params` names only categories that the prompts have."""
    layers = sources.layers
    known = list(categories)
    if sources.settings.prompt_tokens:
        prompts_layer = origin(layers, "prompt_tokens")
    elif sources.settings.dataset:
        prompts_layer = origin(layers, "dataset")
    else:
        prompts_layer = origin(layers, "prompts_file")
    for category in sources.settings.category_generation_params.keys() - set(known):
        layer = origin(layers, "category_generation_params", category)
        # A suite's defaults may well name categories that one experiment's own prompts lack.
        if layer.folder != sources.root or layers.index(layer) >= layers.index(prompts_layer):
            hint = suggest(category, known, f"The categories are {show(known)}.")
            raise InputError(
                f"{layer.source}: category_generation_params.{category}: "
                f"the prompts have no such category. {hint}"
            )


def _file_layer(path: Path) -> list[Layer]:
    return [Layer(label(path), read_object(path), path.parent)] if os.path.lexists(path) else []


def _suite_layers(root: Path) -> list[Layer]:
    """Returns the layers of the suite's defaults file and of its prompts file.

    PEFT's own benchmark keeps its prompts in a file that no setting names.
    """
    layers = _file_layer(root / DEFAULTS_FILE)
    named = any(layer.values.get(key) for layer in layers for key in ("prompts_file", "dataset"))
    if os.path.lexists(root / SUITE_PROMPTS) and not named:
        layers.append(Layer(label(root / SUITE_PROMPTS), {"prompts_file": SUITE_PROMPTS}, root))
    return layers


def _refuse_misnamed_params(folder: Path) -> None:
    """Raises `InputError` for a settings file whose name is almost right.

    It would be ignored, and the defaults would be measured instead.
    """
    if (folder / PARAMS_FILE).exists():
        return
    for path in folder.glob("*"):
        if re.fullmatch(r"benchmarks?[_ -]?param\w*\.json(\.txt)?", path.name, re.IGNORECASE):
            raise InputError(f"{label(path)}: this would be ignored. Rename it to {PARAMS_FILE}.")


def _peak_ram_so_far() -> int:
    """Returns the peak resident memory of this process, in bytes."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return max(peak, psutil.Process().memory_info().rss)
