"""Measurements become a result."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

from adapterbench.events import Measurements
from adapterbench.experiment import Experiment
from adapterbench.results.advice import advise
from adapterbench.results.figures import generation_info
from adapterbench.results.format import (
    BenchmarkResult,
    BenchmarkStatus,
    MetaInfo,
    Overhead,
    RunInfo,
)
from adapterbench.results.provenance import Provenance


def assemble(
    experiment: Experiment,
    provenance: Provenance,
    measured: Measurements,
    status: BenchmarkStatus,
    error: str | None,
    duration: float,
) -> BenchmarkResult:
    """Works on whatever has been measured so far."""
    root = experiment.root
    settings = _without_local_paths(experiment.settings.to_dict(), root)
    given_config = experiment.adapter.config if experiment.adapter else None
    figures = generation_info(experiment.settings, measured)
    warnings = list(measured.warnings)
    if status is BenchmarkStatus.SUCCESS:
        warnings += advise(experiment, measured, figures)
    result = BenchmarkResult(
        headline={
            name: Overhead(**{key: arm[key] for key in Overhead.model_fields})
            for name, arm in figures.arms.items()
            if arm.overhead_pct is not None
        },
        run_info=RunInfo(
            experiment_name=experiment.name,
            status=status,
            error=_without_local_paths(error, root),
            stage=None if status is BenchmarkStatus.SUCCESS else measured.stage,
            warnings=_without_local_paths(warnings, root),
            timestamp=provenance.timestamp,
            duration=round(duration, 1),
            git=provenance.git,
            overridden=experiment.overridden,
            fingerprint=_fingerprint(experiment, settings, provenance, measured),
            hardware=measured.hardware,
            peft_config=_without_local_paths(measured.model.peft_config or given_config, root),
            benchmark_config=settings,
        ),
        generation_info=figures,
        meta_info=MetaInfo(
            **measured.model.model_dump(exclude={"peft_config", "model_id"}),
            model_id=settings["model_id"],
            package_info=provenance.packages,
            system_info=provenance.system | {"accelerator": measured.hardware.accelerator_type},
        ),
    )
    result._root = root
    return result


def _fingerprint(
    experiment: Experiment, settings: dict[str, Any], provenance: Provenance, measured: Measurements
) -> str:
    """Equal for two runs that measured the same thing on the same kind of machine."""
    # The suite's own commit moves with every result that is committed.
    packages = provenance.packages | {"adapterbench-commit-hash": None}
    parts = [
        settings,
        experiment.adapter and experiment.adapter.config,
        provenance.weights_digest,
        experiment.prompts,
        measured.model.model_revision,
        packages,
        measured.hardware.model_dump(exclude={"ram_mb"}),
    ]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def _without_local_paths(value: Any, root: Path) -> Any:
    """Results are shared, and the paths of the suite and of home would name the user."""
    if isinstance(value, dict):
        return {key: _without_local_paths(item, root) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_local_paths(item, root) for item in value]
    if isinstance(value, str):
        for folder, stand_in in ((str(root), "."), (os.path.expanduser("~"), "~")):
            if Path(folder).parent != Path(folder):
                value = re.sub(rf"(?<![\w.~]){re.escape(folder)}(?![\w.-])", stand_in, value)
    return value
