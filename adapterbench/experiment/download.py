"""Fetches an adapter from the hub into its cache."""

from pathlib import Path

from adapterbench.errors import InputError
from adapterbench.experiment.adapter import GENERATION_CONFIG, TOKENIZER_CONFIG
from adapterbench.experiment.suite import ADAPTER_FILE
from adapterbench.experiment.weight_files import DIFFUSERS_FILES, SAFETENSORS, WEIGHT_FILES
from adapterbench.hub import HUB_ID, explain_refusal

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "chat_template.jinja")


def download_adapter(
    adapter_id: str, revision: str | None, place: str, config_only: bool = False
) -> tuple[Path, str]:
    """Downloads "owner/name" or "owner/name/subfolder", and returns its folder and its commit.

    For a diffusion LoRA, which "owner/name/file.safetensors" may name, it returns the file in place
    of the folder.
    """
    parts = adapter_id.split("/")
    repository = "/".join(parts[:2])
    subfolders = parts[2:]
    if not all(HUB_ID.fullmatch(part) for part in parts):
        raise InputError(f'{place} is neither a folder nor a hub id of the form "owner/name".')
    if subfolders and subfolders[-1].endswith(SAFETENSORS):
        file_names = [subfolders.pop()]
    else:
        file_names = [ADAPTER_FILE, *DIFFUSERS_FILES]

    def fetch(name: str, commit: str | None) -> Path | None:
        try:
            return _fetch(repository, "/".join([*subfolders, name]), commit)
        except Exception as error:
            problem = explain_refusal(error, "adapter", repository, revision)
            raise InputError(f"{place} {problem}") from error

    for file_name in file_names:
        first = fetch(file_name, revision)
        if first:
            break
    else:
        raise InputError(
            f"{place} has no {file_names[0]} that can be fetched. Name a diffusion LoRA's file, "
            'as in "owner/name/file.safetensors". For a whole model, use model_id.'
        )
    # The cache keeps a repository's files in a folder that is named after the commit.
    commit = first.parents[len(subfolders)].name
    if first.name != ADAPTER_FILE:
        return first, commit
    if not config_only:
        has_weights = any(fetch(name, commit) for name in WEIGHT_FILES + DIFFUSERS_FILES)
        if not has_weights:
            raise InputError(f"{place} has no {' or '.join(WEIGHT_FILES)} that can be fetched.")
    fetch(GENERATION_CONFIG, commit)
    if fetch(TOKENIZER_CONFIG, commit):
        for name in _TOKENIZER_FILES:
            fetch(name, commit)
    return first.parent, commit


def _fetch(repository: str, name: str, revision: str | None) -> Path | None:
    """Downloads one file, or returns None if the repository lacks it.

    A hub that does not answer has not said that the file is lacking, so that raises.
    """
    import huggingface_hub as hub

    try:
        return Path(hub.hf_hub_download(repository, name, revision=revision))
    except hub.errors.RemoteEntryNotFoundError:
        return None
    except hub.errors.LocalEntryNotFoundError:
        known_missing = hub.try_to_load_from_cache(repository, name, revision=revision) is not None
        # Offline, the cache is all there is, and only the config must be in it.
        if known_missing or (hub.is_offline_mode() and not name.endswith(ADAPTER_FILE)):
            return None
        raise
