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

# These settings may name a file or a folder.
_NAME_FILES = ("prompts_file", "dataset", "images", "audio", "model_id", "gguf_model")


def compare_command(program: str, known: Folders, old: Entry, new: Entry) -> str:
    """Returns the command line that compares the adapters of two results.

    An adapter that neither git nor a folder holds gets a placeholder for the user to fill in.
    """
    old_folder = known.of(old.result)
    new_folder = known.of(new.result)
    same_folder = old_folder == new_folder
    before, after = old.result.run_info, new.result.run_info
    # If one state of one folder gave two adapters, only --set or --sweep can have made them differ.
    set_apart = same_folder and before.git == after.git and before.peft_config != after.peft_config
    words = ["compare"]
    sides = [(old, old_folder, "OLD_FOLDER"), (new, new_folder, "NEW_FOLDER")]
    for side, folder, placeholder in sides:
        run = side.result.run_info
        commit = side.commit if run.git.dirty else (run.git.commit or side.commit)
        if folder is None or (set_apart and run.overridden):
            words.append(placeholder)
        elif side.commit or (side is old and same_folder):
            words.append(f"{commit[:12]}:{label(folder)}" if commit else placeholder)
        else:
            words.append(label(folder))
    for key, value in _settings_to_align(old, new).items():
        if key in _NAME_FILES and new_folder:
            value = _relative_to_cwd(value, new_folder)
        words += ["--set", f"{key}={plain(value)}"]
    return f"{program} {shlex.join(words)}"


def _settings_to_align(old: Entry, new: Entry) -> dict[str, Any]:
    """Returns the settings of the new side's work that the folders alone may not give."""
    before, after = settings_of(old.result), settings_of(new.result)
    overridden = old.result.run_info.overridden or new.result.run_info.overridden
    other_prompts = Conditions.of(old.result).prompts != Conditions.of(new.result).prompts
    defaults = default_settings()
    aligned = {}
    for key, value in after.items():
        if key not in defaults or key in NOT_THE_WORK:
            continue
        may_be_missing = overridden or (other_prompts and key in _NAME_FILES)
        if value != before.get(key) or (value != defaults[key] and may_be_missing):
            aligned[key] = value
    return aligned


def _relative_to_cwd(value: Any, folder: Path) -> Any:
    """Rewrites the paths in a setting for --set, where they no longer start at the folder."""
    if isinstance(value, dict):
        return value | {"name": _relative_to_cwd(value.get("name"), folder)}
    if isinstance(value, list):
        return [_relative_to_cwd(item, folder) for item in value]
    inside = isinstance(value, str) and os.path.exists(folder / value)
    return label(absolute(folder / value)) if inside else value
