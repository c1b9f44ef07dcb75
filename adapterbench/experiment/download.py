"""Fetches an adapter from the hub into its cache."""

from pathlib import Path

from adapterbench.errors import InputError
from adapterbench.experiment.adapter import TOKENIZER_CONFIG
from adapterbench.experiment.hub import HUB_ID, explain_refusal
from adapterbench.experiment.suite import ADAPTER_FILE
from adapterbench.experiment.weight_files import DIFFUSERS_FILES, SAFETENSORS, WEIGHT_FILES

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "chat_template.jinja")


def download_adapter(
    adapter_id: str, revision: str | None, place: str, config_only: bool = False
) -> tuple[Path, str]:
    """The folder and the commit of "owner/name" or "owner/name/subfolder".

    For a diffusion LoRA, which "owner/name/file.safetensors" may name, the file for the folder.
    """
    parts = adapter_id.split("/")
    repository, inside = "/".join(parts[:2]), parts[2:]
    if not all(HUB_ID.fullmatch(part) for part in parts):
        raise InputError(f'{place} is neither a folder nor a hub id of the form "owner/name".')
    named = [inside.pop()] if inside and inside[-1].endswith(SAFETENSORS) else []

    def fetch(name: str, commit: str | None) -> Path | None:
        try:
            return _fetch(repository, "/".join([*inside, name]), commit)
        except Exception as error:
            problem = explain_refusal(error, "adapter", repository, revision)
            raise InputError(f"{place} {problem}") from error

    firsts = named or [ADAPTER_FILE, *DIFFUSERS_FILES]
    if not (first := next(filter(None, (fetch(name, revision) for name in firsts)), None)):
        raise InputError(
            f"{place} has no {firsts[0]} that can be fetched. Name a diffusion LoRA's file, as in "
            '"owner/name/file.safetensors". For a whole model, use model_id.'
        )
    commit = first.parents[len(inside)].name
    if first.name != ADAPTER_FILE:
        return first, commit
    if not (config_only or any(fetch(name, commit) for name in WEIGHT_FILES + DIFFUSERS_FILES)):
        raise InputError(f"{place} has no {' or '.join(WEIGHT_FILES)} that can be fetched.")
    if fetch(TOKENIZER_CONFIG, commit):
        for name in _TOKENIZER_FILES:
            fetch(name, commit)
    return first.parent, commit


def _fetch(repository: str, name: str, revision: str | None) -> Path | None:
    """None for a file that the repository lacks. A hub that does not answer has not said so."""
    import huggingface_hub as hub

    try:
        return Path(hub.hf_hub_download(repository, name, revision=revision))
    except hub.errors.RemoteEntryNotFoundError:
        return None
    except hub.errors.LocalEntryNotFoundError:
        lacked = hub.try_to_load_from_cache(repository, name, revision=revision) is not None
        # Offline, the cache is all there is, and only the config must be in it.
        if lacked or (hub.is_offline_mode() and not name.endswith(ADAPTER_FILE)):
            return None
        raise
