"""Builds a result from a run's measurements."""

from adapterbench.analysis.figures import generation_info
from adapterbench.analysis.highest_rates import highest_rates
from adapterbench.analysis.load import cost_of_enabling, under_load
from adapterbench.analysis.warnings import advise
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.events import AdapterBuilt, Failure, Measurements
from adapterbench.schema.generation import AdapterInfo, GenerationInfo
from adapterbench.schema.result import BenchmarkStatus, MetaInfo, Result, RunInfo, Sweep
from adapterbench.schema.sections import Overhead
from adapterbench.stats.estimate import significant
from adapterbench.storage.fingerprint import fingerprint, without_local_paths
from adapterbench.storage.provenance import Provenance


def assemble(
    experiment: Experiment,
    provenance: Provenance,
    measured: Measurements,
    failure: Failure | None,
    duration: float,
    status: BenchmarkStatus | None = None,
) -> Result:
    """Builds the result from whatever has been measured so far, even if the run is unfinished."""
    if not (status or failure or measured.generations) and experiment.command == "run":
        failure = Failure("the worker ended with nothing timed. Run with -v to see why.")
    if not status:
        status = BenchmarkStatus.FAILED if failure else BenchmarkStatus.SUCCESS
    root = experiment.root
    sweep = None
    if experiment.sweep:
        swept_experiment, point = experiment.sweep
        sweep = Sweep(experiment=swept_experiment, point=without_local_paths(point, root))
    folder = str(experiment.folder) if experiment.folder else None
    settings = without_local_paths(experiment.settings.to_dict(), root)
    built = measured.last(AdapterBuilt, experiment.subject or "")
    adapter = built.adapter if built else None
    config = experiment.adapter.config if experiment.adapter else None
    if adapter:
        config = adapter.peft_config
    figures = generation_info(experiment, measured)
    warnings = measured.warnings
    if status is BenchmarkStatus.SUCCESS:
        warnings += advise(experiment, measured, figures)
    result = Result(
        headline={
            name: Overhead.of(arm.overhead)
            for name, arm in figures.arms.items()
            if arm.overhead_pct is not None
        },
        run_info=RunInfo(
            experiment_name=experiment.name,
            command=experiment.command,
            folder=without_local_paths(folder, root),
            status=status,
            error=without_local_paths(_error_message(failure, figures) if failure else None, root),
            stage=None if status is BenchmarkStatus.SUCCESS else measured.stage,
            warnings=without_local_paths(warnings, root),
            timestamp=provenance.timestamp,
            duration=round(duration, 1),
            git=provenance.git,
            overridden=experiment.overridden,
            overridden_settings=[key for key in settings if key in experiment.overridden_keys],
            overridden_adapter_fields=list(
                experiment.adapter.overridden if experiment.adapter else ()
            ),
            command_line=without_local_paths(list(experiment.command_line), root),
            longer=experiment.longer_by,
            private_text=provenance.private_text,
            keeps_text=experiment.keeps_text,
            sweep=sweep,
            identity=provenance.identity,
            hardware=measured.hardware,
            peft_config=without_local_paths(config, root),
            benchmark_config=settings,
        ),
        concurrency=under_load(measured, experiment.settings.latency_target),
        highest_rates=highest_rates(measured, experiment.settings.latency_target),
        enabling_lora=cost_of_enabling(measured, experiment.subject),
        generation_info=figures,
        meta_info=MetaInfo(
            **measured.model.model_dump(exclude={"model_id"}),
            model_id=without_local_paths(measured.model.model_id, root) or settings["model_id"],
            package_info=provenance.packages,
            system_info=provenance.system | {"accelerator": measured.hardware.accelerator_type},
        ),
    )
    if adapter:
        _add_adapter(result.meta_info, adapter)
    for arm in figures.arms.values():
        arm.skipped = without_local_paths(arm.skipped, root)
        if arm.adapter:
            config = without_local_paths(arm.adapter.peft_config, root)
            arm.adapter = arm.adapter.model_copy(update={"peft_config": config})
    result.run_info.fingerprint = fingerprint(result)
    return result


def _error_message(failure: Failure, figures: GenerationInfo) -> str:
    """Returns the cause of the failure and, if all arms were skipped, each distinct reason."""
    if not failure.all_skipped:
        return failure.cause
    reasons = [arm.skipped for arm in figures.arms.values() if arm.skipped]
    return "\n".join([failure.cause, *dict.fromkeys(reasons)])


def _add_adapter(meta: MetaInfo, adapter: AdapterInfo) -> None:
    counts = meta.parameters
    counts.trainable_params = adapter.trainable_params
    counts.total_params = (counts.base_params or 0) + adapter.added_params
    counts.param_ratio = significant(adapter.trainable_params / counts.total_params)
    meta.model_size.adapter_bytes = adapter.size_bytes
    meta.model_size.adapter_size_mb = adapter.size_mb
    meta.adapter_weights = adapter.weights
    meta.adapter_revision = adapter.revision
    meta.adapter_dtypes = adapter.dtypes
    meta.adapted_modules = adapter.modules
