"""A hash that says whether a result still stands for an experiment."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from adapterbench.experiment import Experiment
from adapterbench.experiment.hub import PIPELINE_FILE
from adapterbench.schema.result import BenchmarkResult
from adapterbench.schema.run import Hardware

_MODEL_FILES = (".json", ".safetensors", ".bin", ".model", ".txt", ".jinja")
_SAMPLES, _SAMPLE_BYTES = 256, 2**16


def fingerprint(
    experiment: Experiment,
    settings: Mapping[str, Any],
    weights: str | None,
    model_revision: str | None,
    packages: Mapping[str, str | None],
    hardware: Hardware,
) -> str:
    """Equal for two runs that measured the same thing on the same kind of machine."""
    configs = [spec.config for spec in experiment.adapters]
    config = configs[0] if experiment.adapter else configs or None
    machine = [measuring_packages(packages), hardware.model_dump(exclude={"ram_mb"})]
    parts = [settings, config, weights, experiment.prompts, model_revision, *machine]

    return digest([*parts, *experiment.examples])


def measuring_packages(packages: Mapping[str, str | None]) -> dict[str, str | None]:
    # The suite's own commit moves with every result that is committed.
    return {**packages, "adapterbench-commit-hash": None}


def describes(result: BenchmarkResult, experiment: Experiment, weights: str | None) -> bool:
    """Whether the experiment would get this fingerprint where and when the result was made."""
    meta, run = result.meta_info, result.run_info
    settings = settings_beside(result, experiment)
    return run.fingerprint == fingerprint(
        experiment, settings, weights, meta.model_revision, meta.package_info, run.hardware
    )


def settings_beside(result: BenchmarkResult, experiment: Experiment) -> dict[str, Any]:
    """A setting that is newer than the result makes it stale only if it is in use."""
    recorded = result.run_info.benchmark_config or {}
    settings = without_local_paths(experiment.settings.to_dict(), experiment.root)
    if settings["dataset"] and (old := recorded.get("dataset")):
        settings["dataset"] = {k: v for k, v in settings["dataset"].items() if k in old or v}
    return {
        key: value for key, value in settings.items() if key in recorded or experiment.chose(key)
    }


def weights_digest(experiment: Experiment) -> str | None:
    """Of the files that no revision vouches for: trained adapters, a local base, and images."""
    digest = ""
    for spec in (part for whole in experiment.adapters for part in (whole, *whole.experts)):
        if spec.weights:
            with suppress(OSError), spec.weights.open("rb") as file:
                digest += hashlib.file_digest(file, "sha256").hexdigest()
    digest += base_digest(experiment)
    digest += "".join(file.digest for files in experiment.attachments.values() for file in files)
    return digest or None


def base_digest(experiment: Experiment) -> str:
    """Empty for a base from the hub."""
    return "".join(map(_sampled_digest, model_files(experiment)))


def model_files(experiment: Experiment) -> list[Path]:
    """Those of a base in a folder."""
    if not os.path.isabs(experiment.model):
        return []
    folder = Path(experiment.model)
    files = [*folder.glob("*"), *(folder.glob("*/*") if (folder / PIPELINE_FILE).exists() else ())]
    return sorted(file for file in files if file.suffix in _MODEL_FILES and file.is_file())


def _sampled_digest(path: Path) -> str:
    """A base may be many gigabytes, and training changes it throughout."""
    digest = hashlib.sha256()
    with suppress(OSError), path.open("rb") as file:
        size = path.stat().st_size
        digest.update(str(size).encode())
        for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
            file.seek(start)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def without_local_paths(value: Any, root: Path) -> Any:
    """Results are shared, and the paths of the suite and of home would name the user."""
    if isinstance(value, dict):
        return {key: without_local_paths(item, root) for key, item in value.items()}
    if isinstance(value, list):
        return [without_local_paths(item, root) for item in value]
    if isinstance(value, str):
        for folder, stand_in in ((str(root), "."), (os.path.expanduser("~"), "~")):
            if Path(folder).parent != Path(folder):
                value = re.sub(rf"(?<![\w.~]){re.escape(folder)}(?![\w.-])", stand_in, value)
    return value


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
