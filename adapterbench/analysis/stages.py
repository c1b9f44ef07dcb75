"""A run by stage: reading and preparing the inputs, loading the model, and the work itself."""

from statistics import fmean

from adapterbench.schema.events import EnergyMeasured, Measurements, Peak, Staged
from adapterbench.schema.generation import ArmResult, Stage
from adapterbench.stats.estimate import significant

BEFORE_THE_RUNS = ("load_dataset", "preprocess_dataset", "load_model")


def stages_of(measured: Measurements, arms: dict[str, ArmResult], subject: str) -> dict[str, Stage]:
    staged = {event.name: event.stage for event in measured.of_kind(Staged)}
    stages = {name: staged[name] for name in BEFORE_THE_RUNS if name in staged}

    for name in measured.work.stages:
        if stage := _running(name, subject, arms[subject], measured):
            stages[name] = stage
    energy = measured.last(EnergyMeasured)
    energies = energy.by_stage if energy else {}
    return {
        name: stage.model_copy(update={"energy": energies.get(name), "throughput": _rate(stage)})
        for name, stage in stages.items()
    }


def _running(name: str, subject: str, arm: ArmResult, measured: Measurements) -> Stage | None:
    """Returns a stage's figures as the mean over the categories.

    A category that lacks the stage counts as doing none of it.
    """
    work = measured.work
    phases = work.stages[name]
    times = {
        category: sum(
            figures.phases[phase].time or 0 for phase in phases if phase in figures.phases
        )
        for category, figures in arm.by_category.items()
        if figures.phases
    }
    if not any(times.values()):
        return None
    by_phase = (peak.by_phase for peak in measured.of_kind(Peak, subject))
    peaks = [pairs[phase] for pairs in by_phase for phase in phases if phase in pairs]
    return Stage(
        arm=subject,
        time=significant(fmean(times.values())),
        volume=significant(fmean(work.by_category[category].volumes[name] for category in times)),
        unit=work.unit,
        peak_ram_memory_mb=max((ram for ram, _ in peaks), default=None),
        peak_accelerator_memory_mb=max((mib for _, mib in peaks if mib is not None), default=None),
    )


def _rate(stage: Stage) -> float | None:
    """Returns a stage's throughput, in its unit a second."""
    return significant(stage.volume / stage.time) if stage.volume and stage.time else None
