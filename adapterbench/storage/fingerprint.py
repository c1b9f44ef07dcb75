"""Hashes of everything that a run measured, which tell whether a result is current.

An identity has one hash for each part of an experiment. A fingerprint is a single hash of the
identity, the settings, the code and the machine. `without_local_paths` keeps the user's own paths
out of a result.
"""

import hashlib
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from adapterbench.experiment.experiment import Experiment
from adapterbench.files import digest
from adapterbench.hub import PIPELINE_FILE
from adapterbench.schema.result import Result
from adapterbench.settings.config import BenchmarkConfig

Identity = dict[str, str | None]

INCIDENTAL = BenchmarkConfig.with_role("incidental")
METHOD = "adapterbench-method"
"""The key, among a result's packages, of the version of our way of measuring."""
METHOD_VERSION = "2"
"""Raise it with a change that would move a figure. That makes every stored result stale."""

_MODEL_FILES = (".json", ".safetensors", ".bin", ".model", ".txt", ".jinja")
# Only files with these names are hashed. Notes, logs and a trainer's state change no measurement.
_TOKENIZER = re.compile(
    r"tokenizer.*\.json|(special_tokens_map|added_tokens)\.json|vocab\.\w+|merges\.txt"
    r"|.*\.(model|jinja)|chat_template\.json|generation_config\.json"
)
_MODEL = re.compile(r"(.*config|model_index|.*\.index)\.json|.*\.safetensors|.*model.*\.bin")
_SAMPLES = 256
_SAMPLE_BYTES = 2**16


def identity_of(experiment: Experiment) -> Identity:
    """Returns a hash of each part of an experiment.

    None stands for a part that was not fetched, and so cannot be compared.
    """
    adapters = [part for whole in experiment.adapters for part in (whole, *whole.experts)]
    # A commit on the hub vouches for all its files.
    local = [spec.weights for spec in adapters if spec.weights and not spec.revision]
    beside = (file for weights in local for file in _files_in(weights.parent))
    attached = [file.digest for files in experiment.attachments.values() for file in files]
    inputs: list[object] = [
        experiment.prompts,
        [example.content for example in experiment.examples],
        attached,
    ]
    if experiment.general_text:
        inputs.append(experiment.general_text)
    return {
        "adapter": digest([[spec.config, spec.revision] for spec in adapters]),
        "weights": digest([_file_digest(file) for file in local]),
        "tokenizer": digest([_file_digest(f) for f in beside if _TOKENIZER.fullmatch(f.name)]),
        "inputs": digest(inputs) if experiment.prompts else None,
        "base": digest(base_digest(experiment)),
    }


def fingerprint(result: Result) -> str:
    """Returns a hash that is equal for runs of the same work and code on like machines."""
    run = result.run_info
    meta = result.meta_info
    settings = {k: v for k, v in (run.benchmark_config or {}).items() if k not in INCIDENTAL}
    machine = [code_of(meta.package_info), run.hardware.model_dump(exclude={"ram_mb"})]
    return digest([settings, run.identity, meta.model_revision, machine])


def code_of(packages: Mapping[str, str | None]) -> dict[str, str | None]:
    """Returns the entries of `packages` that identify the code which measures.

    A package's commit is left out if its content is known, since a commit that leaves the content
    as it was changes nothing. Of adapterbench itself, only the version of its method counts.
    """
    code = {}
    for key, value in packages.items():
        if key.startswith("adapterbench-") and key != METHOD:
            continue
        if key.endswith("-commit-hash") and packages.get(key.replace("-commit-", "-content-")):
            continue
        code[key] = value
    return code


def _file_digest(path: Path) -> str | None:
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def _files_in(folder: Path) -> list[Path]:
    return sorted([*folder.glob("*"), *folder.glob("additional_chat_templates/*")])


def base_digest(experiment: Experiment) -> str:
    """Returns a hash of a local base's files, or an empty string for a base from the hub."""
    if experiment.gguf_model:
        return _sampled_digest(experiment.gguf_model)
    files = (f for f in model_files(experiment) if not f.name.startswith("adapter_"))
    read = (f for f in files if _MODEL.fullmatch(f.name) or _TOKENIZER.fullmatch(f.name))
    return "".join(map(_sampled_digest, read))


def model_files(experiment: Experiment) -> list[Path]:
    """Returns the files of a base in a local folder, and none for a base from the hub."""
    if not os.path.isabs(experiment.model):
        return []
    folder = Path(experiment.model)
    files = list(folder.glob("*"))
    if (folder / PIPELINE_FILE).exists():
        files += folder.glob("*/*")
    return sorted(file for file in files if file.suffix in _MODEL_FILES and file.is_file())


def _sampled_digest(path: Path) -> str:
    """Hashes a file's size and evenly spaced samples of it.

    A base may be many gigabytes, and samples are enough because training changes it throughout.
    """
    hasher = hashlib.sha256()
    with suppress(OSError), path.open("rb") as file:
        size = path.stat().st_size
        hasher.update(str(size).encode())
        for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
            file.seek(start)
            hasher.update(file.read(_SAMPLE_BYTES))
    return hasher.hexdigest()


def without_local_paths(value: Any, root: Path) -> Any:
    """Replaces the suite's path with "." and the home folder with "~", throughout `value`.

    Results are shared, and those paths would name the user.
    """
    if isinstance(value, dict):
        return {key: without_local_paths(item, root) for key, item in value.items()}
    if isinstance(value, list):
        return [without_local_paths(item, root) for item in value]
    if isinstance(value, str):
        for folder, stand_in in ((str(root), "."), (os.path.expanduser("~"), "~")):
            is_filesystem_root = Path(folder).parent == Path(folder)
            if not is_filesystem_root:
                value = re.sub(rf"(?<![\w.~]){re.escape(folder)}(?![\w.-])", stand_in, value)
    return value
