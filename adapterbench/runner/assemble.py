"""Measurements become a result."""

from adapterbench.analysis.advice import advise
from adapterbench.analysis.concurrency import under_load
from adapterbench.analysis.enabling import cost_of_enabling
from adapterbench.analysis.figures import generation_info
from adapterbench.analysis.highest_rates import highest_rates
from adapterbench.analysis.raw import significant
from adapterbench.experiment import Experiment
from adapterbench.schema.generation import AdapterInfo, GenerationInfo
from adapterbench.schema.messages import AdapterBuilt, Failure, Measurements
from adapterbench.schema.result import Result
from adapterbench.schema.run import BenchmarkStatus, MetaInfo, RunInfo, Sweep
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
    """Works on whatever has been measured so far."""
    if not (status or failure or measured.generations) and experiment.command == "run":
        failure = Failure("the worker ended with nothing timed. Run with -v to see why.")
    status = status or (BenchmarkStatus.FAILED if failure else BenchmarkStatus.SUCCESS)
    root, sweep = experiment.root, experiment.sweep
    settings = without_local_paths(experiment.settings.to_dict(), root)
    built = measured.last(AdapterBuilt, experiment.subject or "")
    adapter = built and built.adapter
    config = adapter.peft_config if adapter else experiment.adapter and experiment.adapter.config
    figures = generation_info(experiment, measured)
    warnings = measured.warnings
    if status is BenchmarkStatus.SUCCESS:
        warnings += advise(experiment, measured, figures)
    result = Result(
        headline={
            name: arm.overhead()
            for name, arm in figures.arms.items()
            if arm.overhead_pct is not None
        },
        run_info=RunInfo(
            experiment_name=experiment.name,
            command=experiment.command,
            folder=without_local_paths(experiment.folder and str(experiment.folder), root),
            status=status,
            error=without_local_paths(failure and _cause(failure, figures), root),
            stage=None if status is BenchmarkStatus.SUCCESS else measured.stage,
            warnings=without_local_paths(warnings, root),
            timestamp=provenance.timestamp,
            duration=round(duration, 1),
            git=provenance.git,
            overridden=experiment.overridden,
            overridden_settings=[key for key in settings if key in experiment.overridden_keys],
            sweep=sweep and Sweep(experiment=sweep[0], point=without_local_paths(sweep[1], root)),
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


def _cause(failure: Failure, figures: GenerationInfo) -> str:
    reasons = [arm.skipped for arm in figures.arms.values() if arm.skipped and failure.all_skipped]
    return "\n".join([failure.cause, *dict.fromkeys(reasons)])


def _add_adapter(meta: MetaInfo, adapter: AdapterInfo) -> None:
    counts, size = meta.parameters, meta.model_size
    counts.trainable_params = adapter.trainable_params
    counts.total_params = (counts.base_params or 0) + adapter.added_params
    counts.param_ratio = significant(adapter.trainable_params / counts.total_params)
    size.adapter_bytes, size.adapter_size_mb = adapter.size_bytes, adapter.size_mb
    meta.adapter_weights, meta.adapter_revision = adapter.weights, adapter.revision
    meta.adapter_dtypes, meta.adapted_modules = adapter.dtypes, adapter.modules
