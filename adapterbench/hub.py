"""Asks the model hub for a model's commit or config, and explains why a request failed."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from adapterbench.errors import first_line

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

MODEL_FILE = "config.json"
PIPELINE_FILE = "model_index.json"
INDEX_FILES = (MODEL_FILE, PIPELINE_FILE)
HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_LOG_IN = "run `hf auth login` or set HF_TOKEN"


def resolve_revision(model: str, revision: str | None) -> str | None:
    """Returns the commit that a revision stands for now, or None for a local folder."""
    return None if os.path.isdir(model) else index_file(model, revision).parent.name


def index_file(model: str, revision: str | None) -> Path:
    """Returns the file that marks a folder or a repository as a model, or else as a pipeline."""
    from huggingface_hub import errors, hf_hub_download

    if os.path.isdir(model):
        return next(file for name in INDEX_FILES if (file := Path(model, name)).is_file())
    try:
        return Path(hf_hub_download(model, MODEL_FILE, revision=revision))
    except errors.EntryNotFoundError:
        with suppress(errors.EntryNotFoundError):
            return Path(hf_hub_download(model, PIPELINE_FILE, revision=revision))
        raise


def local_folder(model: str, revision: str | None) -> Path | None:
    """Returns the folder that holds a model's files on this machine, without asking the hub."""
    from huggingface_hub import try_to_load_from_cache

    if os.path.isdir(model):
        return Path(model)
    cached = try_to_load_from_cache(model, MODEL_FILE, revision=revision)
    return Path(cached).parent if isinstance(cached, str) else None


def folder_with(model: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """Returns a model's folder, with those of its files that match, as far as they can be had."""
    from huggingface_hub import snapshot_download

    if not os.path.isdir(model):
        with suppress(*hub_errors()):
            snapshot_download(model, revision=revision, allow_patterns=list(patterns))
    return index_file(model, revision).parent


def hub_errors() -> tuple[type[Exception], ...]:
    """Returns the exception types with which a request to the hub fails."""
    from huggingface_hub import errors

    # Older versions of huggingface_hub have no RevisionResolutionError.
    return OSError, errors.EntryNotFoundError, getattr(errors, "RevisionResolutionError", OSError)


def explain_refusal(
    error: BaseException, kind: str, name: str, revision: str | None = None, *not_found: type
) -> str:
    """Returns why the hub did not give `name`, as the rest of a sentence that starts with it.

    `kind` is a noun such as "model". `not_found` adds exception types that mean it does not exist.
    """
    from huggingface_hub import errors

    def caused_by(*kinds: type) -> bool:
        return any(isinstance(cause, kinds) for cause in _causes(error))

    statuses = _statuses(error)
    if caused_by(errors.GatedRepoError):
        prefix = "datasets/" if kind == "data set" else ""
        page = f"https://huggingface.co/{prefix}{name}"
        return f"is gated. Accept its terms at {page}, then {_LOG_IN}."
    if caused_by(errors.RevisionNotFoundError):
        return f'has no revision "{revision}". Name a branch, tag or commit.'
    if caused_by(errors.RepositoryNotFoundError, *not_found) or statuses & {401, 403, 404}:
        at = f' at revision "{revision}"' if revision else ""
        return (
            f"is no local {kind}, and the hub will not give it to you{at}. Check the spelling; "
            f"if it is private or gated, {_LOG_IN}."
        )
    if 429 in statuses:
        return f"cannot be fetched, since the hub limits your requests. Wait, or {_LOG_IN}."
    if caused_by(errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled, ConnectionError):
        return (
            "is not in the cache, and the hub cannot be reached. Check the connection and "
            "HF_HUB_OFFLINE, or give a local path."
        )
    return f"cannot be loaded: {first_line(error)}"


def lacks_revision(model: str, revision: str) -> bool:
    """Checks whether the hub has the model, and says that it has no such revision."""
    try:
        index_file(model, revision)
    except hub_errors() as error:
        return 404 in _statuses(error) and bool(model_config(model, None))
    return False


def model_config(model: str, revision: str | None) -> dict[str, Any]:
    """Returns the model's config, or {} if it cannot be read. The worker then says why."""
    with suppress(Exception):
        return dict(json.loads(index_file(model, revision).read_bytes()))
    return {}


def _causes(error: BaseException) -> list[BaseException]:
    causes = [error]
    cause = error.__cause__
    while cause and cause not in causes:
        causes.append(cause)
        cause = cause.__cause__
    return causes


def _statuses(error: BaseException) -> set[int | None]:
    """Returns the HTTP status codes of an error and of its causes."""
    responses = (getattr(cause, "response", None) for cause in _causes(error))
    return {getattr(response, "status_code", None) for response in responses}
