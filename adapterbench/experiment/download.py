"""Fetches an adapter from the hub into its cache."""

from pathlib import Path

from adapterbench.errors import InputError
from adapterbench.experiment.adapter import TOKENIZER_CONFIG, WEIGHT_FILES
from adapterbench.experiment.hub import HUB_ID, explain_refusal
from adapterbench.experiment.suite import ADAPTER_FILE

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "chat_template.jinja")


def download_adapter(
    adapter_id: str, revision: str | None, place: str, config_only: bool = False
) -> tuple[Path, str]:
    """The folder and the commit of "owner/name" or "owner/name/subfolder"."""
    from huggingface_hub import errors, hf_hub_download

    parts = adapter_id.split("/")
    repository, inside = "/".join(parts[:2]), parts[2:]
    if not all(HUB_ID.fullmatch(part) for part in parts):
        raise InputError(f'{place} is neither a folder nor a hub id of the form "owner/name".')

    def fetch(name: str, commit: str | None) -> Path | None:
        try:
            return Path(hf_hub_download(repository, "/".join([*inside, name]), revision=commit))
        except errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:
            # Offline, a file that the repository lacks looks like one that is not cached.
            if name != ADAPTER_FILE and isinstance(error, errors.LocalEntryNotFoundError):
                return None
            problem = explain_refusal(error, "adapter", repository, revision)

            raise InputError(f"{place} {problem}") from error

    if (config := fetch(ADAPTER_FILE, revision)) is None:
        raise InputError(f"{place} has no {ADAPTER_FILE}. For a whole model, use model_id.")
    commit = config.parents[len(inside)].name
    if not (config_only or any(fetch(name, commit) for name in WEIGHT_FILES)):
        raise InputError(f"{place} has no {' or '.join(WEIGHT_FILES)} that can be fetched.")
    if fetch(TOKENIZER_CONFIG, commit):
        for name in _TOKENIZER_FILES:
            fetch(name, commit)
    return config.parent, commit
