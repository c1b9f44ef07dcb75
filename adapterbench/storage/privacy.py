"""Keeps the text of a data file that git does not track out of what is saved, committed and sent.

The names of columns, categories and JSON fields stay, since the figures are listed under them.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from adapterbench.data.rows import FORMATS
from adapterbench.errors import QUOTING, InputError
from adapterbench.experiment.experiment import Experiment
from adapterbench.files import digest
from adapterbench.schema.generation import Prompt, Sample
from adapterbench.schema.result import Result
from adapterbench.schema.sections import Section
from adapterbench.storage.fingerprint import without_local_paths
from adapterbench.storage.repository import repository

_Section = TypeVar("_Section", bound=Section)


def has_private_text(experiment: Experiment) -> bool:
    """Returns whether an experiment's data file is one whose text must not be shared."""
    file = experiment.data_file
    if file is None:
        return False
    if experiment.settings.dataset:
        return not _is_tracked(file)
    # A prompts file is written to be shared with its experiment, unless git is told otherwise.
    return _is_ignored(file)


def for_saving(result: Result) -> Result:
    """Returns the result as a file may hold it."""
    run = result.run_info
    if result.shipping and result.shipping.serve_command:
        # The screen shows the real paths, so that the command starts as it is printed.
        command = without_local_paths(result.shipping.serve_command, Path.cwd())
        shipping = result.shipping.model_copy(update={"serve_command": command})
        result = result.model_copy(update={"shipping": shipping})
    return without_text(result) if run.private_text and not run.keeps_text else result


def for_a_report(result: Result, root: Path) -> Result:
    """Returns a stored result as a report may show it, unless the report is asked for the text."""
    is_private = result.run_info.private_text
    if is_private is None:
        is_private = _names_an_untracked_file(result, root)
    return without_text(result) if is_private else result


def without_text(result: Result) -> Result:
    """Returns a copy without prompts, answers and outputs, and without the messages' quotations."""
    info = result.generation_info
    categories = {
        name: category.model_copy(update={"samples": list(map(_hashed, category.samples))})
        for name, category in info.by_category.items()
    }
    matches = info.matches.model_copy(update={"wrong": {}}) if info.matches else None
    arms = {name: _with_unquoted("skipped", arm) for name, arm in info.arms.items()}
    info = info.model_copy(update={"by_category": categories, "matches": matches, "arms": arms})
    shipping = result.shipping
    if shipping:
        forms = [_with_unquoted("skipped", form) for form in shipping.forms]
        shipping = _with_unquoted("write_error", shipping).model_copy(update={"forms": forms})
    run = result.run_info.model_copy(
        update={
            "private_text": True,
            "error": _unquoted(result.run_info.error) if result.run_info.error else None,
            "warnings": list(map(_unquoted, result.run_info.warnings)),
        }
    )
    return result.model_copy(
        update={"generation_info": info, "run_info": run, "shipping": shipping}
    )


def hash_of(prompt: Prompt) -> str | None:
    """Returns a prompt's hash, which is the same whether its text is there or was left out."""
    return prompt.prompt_hash if prompt.prompt is None else digest(prompt.prompt)


def _hashed(sample: Sample) -> Sample:
    return sample.model_copy(
        update={"prompt": None, "prompt_hash": hash_of(sample), "generated_text": {}}
    )


def _with_unquoted(key: str, section: _Section) -> _Section:
    """Returns a copy in which the message under this key, if there is one, quotes nothing."""
    message = section[key]
    return section.model_copy(update={key: _unquoted(message)}) if message else section


def _unquoted(message: str) -> str:
    return message.partition(QUOTING)[0]


def _names_an_untracked_file(result: Result, root: Path) -> bool:
    """Judges a result that is older than `private_text`, by where its data set is now."""
    dataset = (result.run_info.benchmark_config or {}).get("dataset")
    name = str(dataset.get("name", "")) if isinstance(dataset, dict) else ""
    if Path(name).suffix.lower() not in FORMATS:
        return False
    starts = (root / os.path.expanduser(result.run_info.folder or ""), root)
    return not any(_is_tracked(start / os.path.expanduser(name)) for start in starts)


def _is_tracked(path: Path) -> bool:
    """Returns whether git tracks a file, or every file of a folder. A link counts as its target."""
    path = path.resolve()
    with suppress(InputError), repository(path.parent) as repo:
        spec = f":(literal){path}"
        return bool(repo.git.ls_files("--", spec)) and not repo.git.ls_files("--others", "--", spec)
    return False


def _is_ignored(file: Path) -> bool:
    file = file.resolve()
    with suppress(InputError), repository(file.parent) as repo:
        return bool(repo.git.check_ignore("--", str(file), with_exceptions=False))
    return False
