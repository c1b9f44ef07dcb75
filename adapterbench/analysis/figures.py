"""Builds a result's `generation_info`: the figures by arm and category.

The "subject" is the arm that has the experiment's own adapter. PEFT's format knows only that one.
"""

from collections.abc import Iterable, Sequence
from statistics import fmean

import numpy as np

from adapterbench.analysis.memory import least_resolution
from adapterbench.analysis.raw import samples_of
from adapterbench.analysis.stages import stages_of
from adapterbench.answers.scores import add_quality
from adapterbench.experiment.arms import ArmSpec
from adapterbench.experiment.experiment import Experiment
from adapterbench.files import MIB
from adapterbench.schema.events import ArmFact, EnergyMeasured, Measurements, MemoryRead, Peak, Work
from adapterbench.schema.generation import (
    ArmFigures,
    ArmResult,
    Category,
    Energy,
    GenerationInfo,
    Memory,
    Metrics,
    Percentiles,
    Phase,
    Sampling,
)
from adapterbench.schema.sections import BetweenRuns, EstimatedOverhead, Overhead
from adapterbench.settings.config import BenchmarkConfig
from adapterbench.stats.disturbance import is_too_disturbed, undisturbed_share
from adapterbench.stats.estimate import Estimate, mean_of, significant
from adapterbench.stats.overhead import PairedTimes, own_times, paired_times
from adapterbench.stats.samples import BASE, DECODE, PREFILL, Generation, by_category, with_arms

TimedCategory = tuple[PairedTimes, list[Generation]]
"""An arm's times in one category, and the generations that they come from."""


def generation_info(experiment: Experiment, measured: Measurements) -> GenerationInfo:
    if experiment.trains:
        # Training steps have a section of their own.
        measured = measured.without_samples()
    settings = experiment.settings
    subject = experiment.subject
    groups = by_category(measured.generations)
    arms = {arm.name: _arm(arm, groups, measured, settings.batch_size) for arm in experiment.arms}
    base = arms[BASE]
    adapter = arms.get(subject or "", ArmResult())
    energy = measured.last(EnergyMeasured)
    samples = samples_of(measured, subject)
    loads = measured.work.by_category
    categories = {
        name: Category(
            metrics=_metrics(
                base.by_category.get(name, ArmFigures()),
                adapter.by_category.get(name, ArmFigures()),
                groups[name][0].tokens if name in groups else None,
            ),
            generation_params=loads[name].params if name in loads else {},
            samples=samples[name],
        )
        for name in measured.prompts
    }
    metrics = [category.metrics for category in categories.values()]
    overall = _metrics(base, adapter, _mean(each.generated_tokens for each in metrics))
    overall.time_per_token = _mean(each.time_per_token for each in metrics)
    info = GenerationInfo(
        overall=overall,
        subject=subject,
        unit=measured.work.unit,
        sampling=_sampling(settings, measured, arms),
        arms=arms,
        energy=energy.energy if energy else Energy(reason=_why_no_energy(settings)),
        stages=stages_of(measured, arms, subject if subject and adapter.phases else BASE),
        memory=_memory(adapter, measured, settings),
        by_category=categories,
        rows_to_score=len(experiment.examples) if experiment.scores_answers else None,
        answered_share=experiment.answered_share if experiment.settings.quality else None,
    )
    add_quality(info, measured)
    return info


def _arm(
    spec: ArmSpec, groups: dict[str, list[Generation]], measured: Measurements, batch: int
) -> ArmResult:
    name = spec.name
    facts = {"skipped": spec.skipped, "variant_of": spec.form_of}
    for fact in measured.of_kind(ArmFact, name):
        facts |= {key: value for key, value in vars(fact).items() if key != "arm"}
    arm = ArmResult.model_validate(facts)
    if arm.skipped:
        return arm
    peaks = measured.of_kind(Peak, name)
    # A run that was cut short may not have made up for what was disturbed.
    is_sound = not is_too_disturbed(measured.generations, name, BASE)
    comparisons = paired_times(measured.generations, name) if is_sound else {}
    timed = {key: (paired, with_arms(groups[key], name)) for key, paired in comparisons.items()}
    arm.generations = sum(len(group) for _, group in timed.values()) or None
    if timed and spec.form_of:
        timed = _with_unchecked_categories(timed, groups)
    by_category = {
        category: _figures(
            name,
            [timed[category]] if category in timed else [],
            [peak for peak in peaks if peak.category == category],
            measured.work,
            batch,
        )
        for category in measured.prompts
    }
    figures = _figures(name, list(timed.values()), peaks, measured.work, batch)
    arm.size_mb = round(arm.size_bytes / MIB, 4) if arm.size_bytes else arm.size_bytes
    return arm.model_copy(update=dict(figures) | {"by_category": by_category})


def _with_unchecked_categories(
    timed: dict[str, TimedCategory], groups: dict[str, list[Generation]]
) -> dict[str, TimedCategory]:
    """Adds the categories that a form sat out, since it does the base's work and was only checked.

    Its times there are the base's, times the ratio that the check found. Without them, its mean
    time would be that of the shortest prompts alone.
    """
    ratio = 1 + fmean(paired.total.value for paired, _ in timed.values()) / 100
    found = {}
    for category, group in groups.items():
        times = {phase: ratio * seconds for phase, seconds in own_times(group, BASE).items()}
        inferred = PairedTimes(total=Estimate(100 * (ratio - 1)), phases={}, times=times)
        found[category] = timed.get(category, (inferred, group))
    return found


def _figures(
    arm: str,
    timed: Sequence[TimedCategory],
    peaks: Sequence[Peak],
    work: Work,
    batch: int,
) -> ArmFigures:
    """Returns an arm's figures for one category, or their mean over several."""
    figures = ArmFigures(
        peak_ram_memory_mb=_highest(peak.ram for peak in peaks),
        peak_accelerator_memory_mb=_highest(peak.allocated for peak in peaks),
        peak_accelerator_reserved_mb=_highest(peak.reserved for peak in peaks),
    )
    if not timed:
        return figures
    # An overhead comes only from categories in which the arm itself ran.
    own = [paired for paired, group in timed if arm != BASE and arm in group[0].arms]
    figures.total_time = _mean(paired.total_time for paired, _ in timed)
    rate = _mean(_delivered(group[0], work, batch) / paired.total_time for paired, group in timed)
    setattr(figures, f"{work.unit}_per_second", rate)
    for name in dict.fromkeys(phase for paired, _ in timed for phase in paired.times):
        having = [(paired, group) for paired, group in timed if name in paired.times]
        phase = None
        if estimates := [paired.phases[name] for paired in own if name in paired.phases]:
            phase = EstimatedOverhead.from_estimate(mean_of(estimates))
        if name in (PREFILL, DECODE):
            setattr(figures, name, Overhead.of(phase.overhead) if phase else None)
        counts = {len(group[0].times[name][BASE]) for _, group in having}
        figures.phases[name] = Phase(
            **dict(phase or {}),
            time=_mean(paired.times[name] for paired, _ in having),
            steps=counts.pop() if len(counts) == 1 else None,
        )
    if PREFILL in figures.phases:
        _add_token_figures(figures, arm, timed, batch)
    if own:
        total = EstimatedOverhead.from_estimate(mean_of([paired.total for paired in own]))
        figures = figures.model_copy(update=dict(total))
    return figures


def _delivered(generation: Generation, work: Work, batch: int) -> float:
    """Returns how many units of work, such as tokens or images, one generation delivers."""
    load = work.by_category.get(generation.category)
    if load:
        return load.delivers
    tokens = generation.tokens or 1
    return batch * tokens


def _add_token_figures(
    figures: ArmFigures, arm: str, timed: Sequence[TimedCategory], batch: int
) -> None:
    figures.time_to_first_token = _mean(
        paired.total_time - paired.times.get(DECODE, 0) for paired, _ in timed
    )
    if figures.phases.keys() - {PREFILL, DECODE}:
        times = (paired.times[PREFILL] + paired.times.get(DECODE, 0) for paired, _ in timed)
        figures.language_model_time = _mean(times)
    if decoding := [(paired, group) for paired, group in timed if DECODE in paired.times]:
        paces = [
            paired.times[DECODE] / len(group[0].times[DECODE][BASE]) for paired, group in decoding
        ]
        figures.time_per_output_token = _mean(paces)
        figures.decode_tokens_per_second = _mean(batch / pace for pace in paces)
        own = [each for _, group in decoding for each in with_arms(group, arm)]
        if tokens := [sum(step) for each in own for step in each.times[DECODE][arm]]:
            p50, p90, p99 = map(significant, np.percentile(tokens, [50, 90, 99]))
            figures.time_per_output_token_percentiles = Percentiles(p50=p50, p90=p90, p99=p99)


def _metrics(base: ArmFigures, adapter: ArmFigures, tokens: float | None) -> Metrics:
    """Returns the figures that PEFT's format has for a category, or for all of them."""
    total = adapter.total_time
    return Metrics(
        inference_overhead_pct=adapter.overhead_pct,
        inference_overhead_ci_pct=adapter.overhead_ci_pct,
        inference_time=total,
        base_inference_time=base.total_time,
        time_per_token=significant(total / tokens) if total and tokens else None,
        generated_tokens=tokens,
    )


def _memory(adapter: ArmResult, measured: Measurements, settings: BenchmarkConfig) -> Memory:
    peaks = measured.of_kind(Peak)
    memory = Memory(
        peak_ram_memory_mb=adapter.peak_ram_memory_mb,
        peak_accelerator_memory_mb=adapter.peak_accelerator_memory_mb,
        process_peak_ram_memory_mb=_highest(peak.process_ram for peak in peaks),
        memory_logs=[event.log for event in measured.of_kind(MemoryRead)],
    )
    if peaks:
        memory.method = "own process" if peaks[0].alone else "subtraction"
        highest = max(peak.ram for peak in peaks)
        memory.ram_resolution_mb = least_resolution(memory.method, highest, settings.quantized)
    return memory


def _sampling(
    settings: BenchmarkConfig, measured: Measurements, arms: dict[str, ArmResult]
) -> Sampling | None:
    if not measured.generations:
        return None
    share = undisturbed_share(measured.generations)
    reached = None
    if aim := settings.precision_pct:
        reached = all(arm.overhead.is_as_precise_as(aim) for arm in arms.values() if arm.overhead)
    return Sampling(
        generations=len(measured.generations),
        timed_s=round(sum(g.total(arm) for g in measured.generations for arm in g.arms), 2),
        undisturbed=None if share is None else round(share, 3),
        stopped_by=measured.stopped_by,
        precision_reached=reached,
        shared_with=measured.shared_with,
        between_runs=BetweenRuns(**measured.generations[0].allowance._asdict()),
    )


def _why_no_energy(settings: BenchmarkConfig) -> str:
    if settings.energy == "off":
        return 'energy is "off". Set it to "measure" or "estimate".'
    return "The run ended before the energy pass."


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return significant(fmean(known)) if known else None


def _highest(values: Iterable[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)
