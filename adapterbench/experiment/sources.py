"""Finds the model, the adapter, the prompts and the other files that settings name."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from adapterbench.data.attachments import MAX_FILES, MEDIA, Attachment
from adapterbench.data.dataset import sample_prompts
from adapterbench.data.prompts import Inputs, PromptSet, default_prompts, read_prompts
from adapterbench.data.rows import FORMATS
from adapterbench.errors import InputError, noting, raise_all, show
from adapterbench.experiment.adapter import AdapterSpec, holds_adapter, read_adapter
from adapterbench.experiment.download import download_adapter
from adapterbench.experiment.paths import is_inside, require_files_inside, require_inside
from adapterbench.experiment.suite import ADAPTER_FILE, absolute
from adapterbench.experiment.weight_files import WEIGHT_FILES
from adapterbench.hub import HUB_ID, INDEX_FILES, PIPELINE_FILE, explain_refusal, index_file
from adapterbench.jsonfile import read_lines, read_object
from adapterbench.settings.config import BenchmarkConfig
from adapterbench.settings.layers import Layer, origin

FILE_SETTINGS = ("model_id", "gguf_model", "prompts_file", "dataset", *MEDIA)
"""The settings that may name a file or a folder."""
# These limits on the general text still leave more tokens than are scored.
_MAX_GENERAL_LINES = 20_000
_MAX_GENERAL_CHARACTERS = 200_000


@dataclass(frozen=True)
class NamedPath:
    """A setting's value, taken as a path."""

    path: Path
    place: str
    """How a message starts: the file or option that gave the setting, its key and its value."""
    roots: list[Path]
    """The folders that it must stay inside.

    A path that the user gave directly, and not in a file, has none and may lead anywhere.
    """

    def confined(self) -> Path:
        """Returns the path, after checking that it stays inside its roots."""
        if self.roots:
            require_inside(self.path, self.roots, self.place)
        return self.path


@dataclass(frozen=True)
class Sources:
    """The settings with their layers, which tell where each relative path starts."""

    settings: BenchmarkConfig
    layers: Sequence[Layer]
    root: Path
    fetch: bool = True
    """Whether to download an adapter's weights and a data set's rows."""
    home: Path | None = None
    """Where the folder belongs, if it was taken out of git into another place."""
    loaded: bool = False
    """Whether the model is in memory, so that `model_id` is only its name."""
    given_prompts: PromptSet | None = None

    def model(self) -> str:
        """Returns the base model's hub id, or the absolute path of its folder."""
        if self.loaded:
            return self.settings.model_id
        key, name = base_setting(self.settings)
        return self._model(key, name)

    def attachments(self) -> dict[str, list[Attachment]]:
        """Returns the files that the settings name, keyed by the setting."""
        given = {key: getattr(self.settings, key) for key in MEDIA}
        found = {key: self._media(key, names) for key, names in given.items() if names}
        if compose := self.settings.compose:
            found["compose"] = [self._config("compose.vision_encoder", compose.vision_encoder)]
        return found

    def _media(self, key: str, names: Sequence[str]) -> list[Attachment]:
        suffixes, read = MEDIA[key]
        files = []
        for name in names:
            named = self._locate(key, name)
            if not os.path.exists(named.confined()):
                raise _no_such_file(named)
            inside = [named.path]
            if named.path.is_dir():
                fitting = (f for f in named.path.iterdir() if f.suffix.lower() in suffixes)
                inside = sorted(file for file in fitting if not file.name.startswith("."))
            if not inside:
                raise InputError(f"{named.place} holds no {', '.join(suffixes)} file.")
            files += [replace(named, path=file).confined() for file in inside]
            if len(files) > MAX_FILES:
                raise InputError(f"{named.place}: more files than the limit of {MAX_FILES}.")
        attachments: list[Attachment] = []
        problems: list[str] = []
        for file in files:
            with noting(problems):
                attachments.append(read(file))
        raise_all(map(InputError, problems))
        return attachments

    def _config(self, key: str, name: str) -> Attachment:
        """Returns the config of the model that a setting names."""
        model = self._model(key, name)
        try:
            file = index_file(model, None)
        except Exception as error:
            problem = explain_refusal(error, "model", name)
            raise InputError(f"{self._locate(key, name).place} {problem}") from error
        return Attachment(name, json.dumps(read_object(file), sort_keys=True).encode())

    def _model(self, key: str, name: str) -> str:
        named = self._locate(key, name)
        if any(os.path.isfile(named.path / file) for file in INDEX_FILES):
            # A model outside the suite belongs to this machine. One inside may be a stranger's.
            if is_inside(named.path, named.roots):
                is_pipeline = os.path.isfile(named.path / PIPELINE_FILE)
                require_files_inside(named.path, named.roots, subfolders=is_pipeline)
            return str(named.path)
        if named.path.suffix == ".gguf":
            raise InputError(f'{named.place}: name it in gguf_model, with engine "llama.cpp".')
        if os.path.isfile(named.path / ADAPTER_FILE):
            raise InputError(f"{named.place} is an adapter. Name it in adapter_id.")
        if os.path.isdir(named.path):
            raise InputError(
                f"{named.place} has no config.json. Give a folder made by save_pretrained."
            )
        if not HUB_ID.fullmatch(name):
            raise InputError(
                f'{named.place} is neither a folder nor a hub id of the form "owner/name". '
                f"Name the base with --set {key}=..."
            )
        return name

    def adapter(self, adapter_id: str, overrides: Sequence[Layer]) -> AdapterSpec:
        named = self._locate("adapter_id", adapter_id)
        if holds_adapter(named.path):
            return read_adapter(named.confined(), named.roots, overrides)
        if os.path.exists(named.path):
            raise InputError(f"{named.place} is not a folder that holds an {ADAPTER_FILE}.")
        revision = self.settings.adapter_revision
        folder, commit = download_adapter(
            adapter_id, revision, named.place, config_only=not self.fetch
        )
        spec = read_adapter(folder, overrides=overrides)
        weights = spec.weights or folder / WEIGHT_FILES[0]
        source = adapter_id if folder.is_file() else f"{adapter_id}/{ADAPTER_FILE}"
        return replace(spec, source=source, weights=weights, revision=commit, unread=())

    def existing_file(self, key: str) -> NamedPath:
        """Returns the file that a setting names, or raises if there is none."""
        named = self._locate(key, getattr(self.settings, key))
        if not os.path.isfile(named.confined()):
            raise _no_such_file(named)
        return named

    def prompts(self) -> Inputs:
        if self.given_prompts:
            return Inputs(self.given_prompts)
        if self.settings.dataset:
            return self._dataset(self.settings.dataset.name)
        file = self.prompts_file()
        return Inputs(read_prompts(file), file=file if self.settings.prompts_file else None)

    def prompts_file(self) -> Path:
        if self.settings.prompts_file is None:
            return default_prompts(self.settings.task)
        named = self._locate("prompts_file", self.settings.prompts_file)
        if not os.path.exists(named.confined()):
            raise _no_such_file(named)
        if named.path.suffix.lower() in set(FORMATS) - {".json", ".txt"}:
            raise InputError(f"{named.place} is a table, not a prompts file. Name it in dataset.")
        return named.path

    def general_text(self) -> str | None:
        if self.settings.general_text is None:
            return None
        named = self.existing_file("general_text")
        if named.path.suffix.lower() not in (".txt", ".md"):
            raise InputError(f"{named.place} is not a .txt or .md file. Give plain text.")
        lines = islice(filter(None, map(str.strip, read_lines(named.path))), _MAX_GENERAL_LINES)
        text = "\n".join(lines)[:_MAX_GENERAL_CHARACTERS]
        if len(text.split()) < 2:
            raise InputError(f"{named.place} holds no text. Add some paragraphs.")
        return text

    def _dataset(self, name: str) -> Inputs:
        named = self._locate("dataset.name", name)
        is_file = named.path.suffix.lower() in FORMATS
        if not os.path.exists(named.path):
            # A name without an owner could be one of `datasets`' own readers, such as "json".
            if is_file or "/" not in name or not HUB_ID.fullmatch(name):
                raise _no_such_file(named, ', or a hub id of the form "owner/name"')
            return sample_prompts(self.settings, name, named.place) if self.fetch else Inputs({})
        if named.confined().is_dir():
            # Its card may name files anywhere, on this machine or on other hosts.
            if named.roots:
                raise InputError(f"{named.place} is a folder. Name a file in it, or use --set.")
        elif not (is_file and named.path.is_file()):
            raise InputError(f"{named.place} is not a {', '.join(FORMATS)} file. Convert it.")
        return sample_prompts(self.settings, named.path, named.place)

    def _locate(self, key: str, value: str) -> NamedPath:
        """Resolves a setting's value as a path.

        A relative path starts at the file that gives it, or else at the suite root.
        """
        layer = origin(self.layers, *key.split("."))
        text = os.path.expanduser(value.replace("\\", "/"))
        starts = [layer.folder, self.home, self.root] if layer.folder else [Path.cwd(), self.root]
        places = [absolute(start / text) for start in starts if start]
        return NamedPath(
            path=next((place for place in places if os.path.exists(place)), places[0]),
            place=f"{layer.source}: {key}: {show(value, 200)}",
            roots=[self.root, layer.folder] if layer.folder else [],
        )


def base_setting(settings: BenchmarkConfig) -> tuple[str, str]:
    """Returns the setting that names the checkpoint to load, and its value."""
    if settings.compose:
        return "compose.language_model", settings.compose.language_model
    return "model_id", settings.model_id


def _no_such_file(named: NamedPath, other_way: str = "") -> InputError:
    return InputError(
        f"{named.place}: no such file. Give a path from that folder or the suite root{other_way}."
    )
