"""Measurements become a result."""

from adapterbench.analysis.advice import advise
from adapterbench.analysis.figures import generation_info
from adapterbench.experiment import Experiment
from adapterbench.schema.messages import Measurements
from adapterbench.schema.result import BenchmarkResult, BenchmarkStatus, MetaInfo, RunInfo, Sweep
from adapterbench.storage.fingerprint import fingerprint, without_local_paths
from adapterbench.storage.provenance import Provenance
from adapterbench.studies.explain.analysis import explanation_of
from adapterbench.studies.serving.analysis import serving_of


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
    settings = without_local_paths(experiment.settings.to_dict(), root)
    given_config = experiment.adapter.config if experiment.adapter else None
    figures = generation_info(experiment.settings, measured)
    warnings = list(measured.warnings)
    if status is BenchmarkStatus.SUCCESS:
        warnings += advise(experiment, measured, figures)
    result = BenchmarkResult(
        headline={
            name: arm.overhead()
            for name, arm in figures.arms.items()
            if arm.overhead_pct is not None
        },
        run_info=RunInfo(
            experiment_name=experiment.name,
            command=experiment.command,
            status=status,
            error=without_local_paths(error, root),
            stage=None if status is BenchmarkStatus.SUCCESS else measured.stage,
            warnings=without_local_paths(warnings, root),
            timestamp=provenance.timestamp,
            duration=round(duration, 1),
            git=provenance.git,
            overridden=experiment.overridden,
            sweep=experiment.sweep
            and Sweep(
                experiment=experiment.sweep[0],
                point=without_local_paths(dict(experiment.sweep[1]), root),
            ),
            fingerprint=fingerprint(
                experiment,
                settings,
                provenance.weights_digest,
                measured.model.model_revision,
                provenance.packages,
                measured.hardware,
            ),
            hardware=measured.hardware,
            peft_config=without_local_paths(measured.model.peft_config or given_config, root),
            benchmark_config=settings,
        ),
        generation_info=figures,
        meta_info=MetaInfo(
            **measured.model.model_dump(exclude={"peft_config", "model_id"}),
            model_id=without_local_paths(measured.model.model_id, root) or settings["model_id"],
            package_info=provenance.packages,
            system_info=provenance.system | {"accelerator": measured.hardware.accelerator_type},
        ),
    )
    if experiment.command == "explain":
        result.explanation = explanation_of(measured, figures)
    if experiment.command == "serving":
        result.serving = serving_of(experiment.settings.adapter_counts, measured, figures)
    result._root = root
    return result
