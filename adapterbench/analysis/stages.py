"""A run by stage: reading and preparing the inputs, loading the model, and the work itself."""

from statistics import fmean

from adapterbench.analysis.raw import significant
from adapterbench.schema.messages import Measurements
from adapterbench.schema.result import ArmResult, Stage
from adapterbench.stats.samples import BASE

BEFORE_THE_RUNS = ("load_dataset", "preprocess_dataset", "load_model")


def stages_of(measured: Measurements, arms: dict[str, ArmResult]) -> dict[str, Stage]:
    stages = {name: measured.stages[name] for name in BEFORE_THE_RUNS if name in measured.stages}
    subject = "adapter" if arms.get("adapter", ArmResult()).phases else BASE
    for name in measured.work.stages:
        if stage := _running(name, subject, arms[subject], measured):
            stages[name] = stage
    energies = measured.energy.by_stage if measured.energy else {}
    return {
        name: stage.model_copy(update={"energy": energies.get(name), "throughput": _rate(stage)})
        for name, stage in stages.items()
    }


def _running(name: str, subject: str, arm: ArmResult, measured: Measurements) -> Stage | None:
    """The mean over the categories. One that lacks the stage counts as doing none of it."""
    work, phases = measured.work, measured.work.stages[name]
    times = {
        category: sum(own.phases[phase].time or 0 for phase in phases if phase in own.phases)
        for category, own in arm.by_category.items()
        if own.phases
    }
    if not any(times.values()):
        return None
    peaks = [
        pair
        for peak in measured.peaks
        for phase, pair in peak.by_phase.items()
        if peak.arm == subject and phase in phases
    ]
    return Stage(
        arm=subject,
        time=significant(fmean(times.values())),
        volume=significant(fmean(work.by_category[category].volumes[name] for category in times)),
        unit=work.unit,
        peak_ram_memory_mb=max((ram for ram, _ in peaks), default=None),
        peak_accelerator_memory_mb=max((own for _, own in peaks if own is not None), default=None),
    )


def _rate(stage: Stage) -> float | None:
    return significant(stage.volume / stage.time) if stage.volume and stage.time else None
