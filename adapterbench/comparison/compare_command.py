"""The `compare` command that would time two results' adapters in one lockstep."""

import os
import shlex
from pathlib import Path
from typing import Any

from adapterbench.comparison.comparability import NOT_THE_WORK, Conditions, settings_of
from adapterbench.comparison.result_sets import Entry
from adapterbench.comparison.staleness import Folders
from adapterbench.experiment.jsonfile import label
from adapterbench.experiment.layers import default_settings
from adapterbench.experiment.suite import absolute
from adapterbench.experiment.sweep import plain

_NAME_FILES = ("prompts_file", "dataset", "images", "audio", "model_id", "gguf_model")


def compare_command(program: str, known: Folders, old: Entry, new: Entry) -> str:
    """A form that neither git nor a folder holds is left for the user to fill in."""
    folders = [known.of(side.result) for side in (old, new)]
    same_folder = folders[0] == folders[1]
    before, after = old.result.run_info, new.result.run_info
    # Two adapters from one state of one folder: only --set or --sweep can have told them apart.
    set_apart = same_folder and before.git == after.git and before.peft_config != after.peft_config
    words = ["compare"]
    for side, folder, unknown in zip(
        (old, new), folders, ("OLD_FOLDER", "NEW_FOLDER"), strict=True
    ):
        run = side.result.run_info
        commit = side.commit if run.git.dirty else run.git.commit or side.commit
        if folder is None or (set_apart and run.overridden):
            words.append(unknown)
        elif side.commit or (side is old and same_folder):
            words.append(f"{commit[:12]}:{label(folder)}" if commit else unknown)
        else:
            words.append(label(folder))
    for key, value in _settings_to_align(old, new).items():
        if key in _NAME_FILES and folders[1]:
            value = _from_here(value, folders[1])
        words += ["--set", f"{key}={plain(value)}"]
    return f"{program} {shlex.join(words)}"


def _settings_to_align(old: Entry, new: Entry) -> dict[str, Any]:
    """The new side's work, wherever the folders alone may not give it."""
    before, after = settings_of(old.result), settings_of(new.result)
    overridden = old.result.run_info.overridden or new.result.run_info.overridden
    other_prompts = Conditions.of(old.result).prompts != Conditions.of(new.result).prompts
    defaults = default_settings()
    return {
        key: value
        for key, value in after.items()
        if key in defaults and key not in NOT_THE_WORK
        if value != before.get(key)
        or (value != defaults[key] and (overridden or (other_prompts and key in _NAME_FILES)))
    }


def _from_here(value: Any, folder: Path) -> Any:
    """A path in a folder's settings starts at that folder, and one in --set does not."""
    if isinstance(value, dict):
        return value | {"name": _from_here(value.get("name"), folder)}
    if isinstance(value, list):
        return [_from_here(item, folder) for item in value]
    inside = isinstance(value, str) and os.path.exists(folder / value)
    return label(absolute(folder / value)) if inside else value
