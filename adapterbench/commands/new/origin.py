"""What `new --from` takes over from a checkpoint or another experiment."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from adapterbench.errors import InputError, first_line, raise_all
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.loading import inspect_folder
from adapterbench.experiment.paths import RESULT_FOLDERS, require_inside
from adapterbench.experiment.suite import (
    ADAPTER_FILE,
    EXPERIMENTS,
    PARAMS_FILE,
    absolute,
    at_or_below,
)
from adapterbench.experiment.weight_files import WEIGHT_FILES
from adapterbench.files import label
from adapterbench.jsonfile import read_object
from adapterbench.settings.layers import merge

# What a trainer leaves beside an adapter. It is never copied.
_TRAINING_STATE = (
    "checkpoint-*",
    "global_step*",
    "runs",
    "optimizer*",
    "scheduler.pt",
    "scaler.pt",
    "rng_state*",
    "training_args.bin",
    "trainer_state.json",
    "pytorch_model_fsdp*",
    "README.md",
)
_WEIGHTS_AND_TOKENIZER = (
    *WEIGHT_FILES,
    "tokenizer*",
    "chat_template*",
    "*_tokens*.json",
    "vocab.*",
    "merges.txt",
)


@dataclass(frozen=True)
class Origin:
    """The folder that `--from` names, and the experiment that was read from it."""

    folder: Path
    experiment: Experiment

    @classmethod
    def at(cls, path: str, trust_remote_code: bool) -> Self:
        folder, *others = at_or_below(absolute(path))
        if others:
            raise InputError(f"--from {path}: holds {1 + len(others)} experiments. Name one.")
        experiment, problems = inspect_folder(folder, (), trust_remote_code, fetch=False)
        raise_all(map(InputError, problems))
        assert experiment
        return cls(folder, experiment)

    @property
    def has_weights(self) -> bool:
        return any((self.folder / name).exists() for name in WEIGHT_FILES)

    def adapter(self) -> dict[str, Any]:
        return self._read(ADAPTER_FILE)

    def settings(self, target: Path, with_weights: bool) -> dict[str, Any]:
        """Returns the origin's settings, as they must be written in the folder `target`."""
        settings = self._rebase_paths(target, merge({}, self._read(PARAMS_FILE)))
        if self.has_weights and not with_weights:
            # A config is tied to the base that it names only if it has weights. They are left
            # behind here, so the settings must name the base.
            base = self.experiment.settings.model_dump(include={"model_id", "revision"})
            settings = {key: value for key, value in base.items() if value} | settings
        return dict(settings)

    def copy_files(self, target: Path, with_weights: bool) -> None:
        left_behind = [*_TRAINING_STATE, ADAPTER_FILE, PARAMS_FILE, EXPERIMENTS, *RESULT_FOLDERS]
        if not with_weights:
            left_behind += _WEIGHTS_AND_TOKENIZER
        ignored_at_top = shutil.ignore_patterns(*left_behind)

        def ignore(folder: str, names: list[str]) -> set[str]:
            ignored = {name for name in names if name.startswith(".")}
            if Path(folder) == self.folder:
                ignored |= ignored_at_top(folder, names)
            for name in set(names) - ignored:
                path = Path(folder, name)
                require_inside(path, [self.folder, self.experiment.root], label(path))
            return ignored

        try:
            shutil.copytree(
                self.folder,
                target,
                ignore=ignore,
                dirs_exist_ok=True,
                copy_function=shutil.copyfile,
            )
        except OSError as error:
            raise InputError(
                f"{label(self.folder)}: cannot be copied: {first_line(error)}"
            ) from error

    def _read(self, name: str) -> dict[str, Any]:
        return read_object(self.folder / name) if (self.folder / name).exists() else {}

    def _rebase_paths(self, target: Path, value: Any) -> Any:
        """Rewrites paths that leave the old folder, so they reach the same file from `target`."""
        if isinstance(value, dict):
            return {key: self._rebase_paths(target, item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._rebase_paths(target, item) for item in value]
        if (
            isinstance(value, str)
            and value.startswith("..")
            and os.path.exists(self.folder / value)
        ):
            return Path(os.path.relpath(self.folder / value, target)).as_posix()
        return value
