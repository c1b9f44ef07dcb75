"""The figures of a result, by arm and category."""

from collections.abc import Iterable, Sequence
from statistics import fmean

import numpy as np

from adapterbench.events import Measurements, Peak
from adapterbench.experiment.jsonfile import MIB
from adapterbench.experiment.settings import BenchmarkConfig
from adapterbench.results.format import (
    Arm,
    ArmFigures,
    Category,
    GenerationInfo,
    Memory,
    Metrics,
    Overhead,
    Percentiles,
    Sampling,
)
from adapterbench.results.raw import samples_of, significant
from adapterbench.stats.compare import Comparison, compare
from adapterbench.stats.estimate import Estimate, mean_of
from adapterbench.stats.samples import BASE, Generation, by_category


def generation_info(settings: BenchmarkConfig, measured: Measurements) -> GenerationInfo:
    groups = by_category(measured.generations)
    arms = {
        name: _arm(name, groups, measured, settings.batch_size) for name in [BASE, *settings.arms]
    }
    # PEFT's format has one comparison. It is the adapter's, or null in a run without that arm.
    base, adapter = arms[BASE], arms.get("adapter", Arm())
    samples = samples_of(measured)
    categories = {
        name: Category(
            metrics=_metrics(
                base.by_category.get(name, ArmFigures()),
                adapter.by_category.get(name, ArmFigures()),
                groups[name][0].steps if name in groups else None,
            ),
            generation_params=settings.generation_params(name),
            samples=samples[name],
        )
        for name in measured.prompts
    }
    overall = _metrics(
        base, adapter, _mean(c.metrics.generated_tokens for c in categories.values())
    )
    overall.time_per_token = _mean(c.metrics.time_per_token for c in categories.values())
    return GenerationInfo(
        overall=overall,
        sampling=_sampling(settings, measured, arms),
        arms=arms,
        quality=measured.quality,
        memory=Memory(
            peak_ram_memory_mb=adapter.peak_ram_memory_mb,
            peak_accelerator_memory_mb=adapter.peak_accelerator_memory_mb,
            process_peak_ram_memory_mb=_highest(peak.process_ram for peak in measured.peaks),
            memory_logs=measured.memory_logs,
        ),
        by_category=categories,
    )


def _arm(name: str, groups: dict[str, list[Generation]], measured: Measurements, batch: int) -> Arm:
    if name in measured.skipped:
        return Arm(skipped=measured.skipped[name])
    peaks = [peak for peak in measured.peaks if peak.arm == name]
    comparisons = compare(measured.generations, name)
    timed = {category: (comparisons[category], group) for category, group in groups.items()}
    by_category = {
        category: _figures(
            name,
            [timed[category]] if category in timed else [],
            [peak for peak in peaks if peak.category == category],
            batch,
        )
        for category in measured.prompts
    }
    size = measured.sizes.get(name)
    return Arm(
        **dict(_figures(name, list(timed.values()), peaks, batch)),
        size_mb=size and round(size / MIB, 4),
        size_bytes=size,
        compile=measured.compilations.get(name),
        by_category=by_category,
    )


def _figures(
    arm: str,
    timed: Sequence[tuple[Comparison, list[Generation]]],
    peaks: Sequence[Peak],
    batch: int,
) -> ArmFigures:
    """For one category, or as the mean over several."""
    figures = ArmFigures(
        peak_ram_memory_mb=_highest(peak.ram for peak in peaks),
        peak_accelerator_memory_mb=_highest(peak.allocated for peak in peaks),
        peak_accelerator_reserved_mb=_highest(peak.reserved for peak in peaks),
    )
    if not timed:
        return figures
    comparisons = [comparison for comparison, _ in timed]
    figures.total_time = _mean(c.total_time for c in comparisons)
    figures.time_to_first_token = _mean(c.times["prefill"] for c in comparisons)
    figures.tokens_per_second = _mean(batch * group[0].steps / c.total_time for c, group in timed)
    if decoding := [(c, group) for c, group in timed if "decode" in c.times]:
        figures.time_per_output_token = _mean(
            c.times["decode"] / len(group[0].times["decode"][arm]) for c, group in decoding
        )
        tokens = [sum(s) for _, group in decoding for g in group for s in g.times["decode"][arm]]
        p50, p90, p99 = map(significant, np.percentile(tokens, [50, 90, 99]))
        figures.time_per_output_token_percentiles = Percentiles(p50=p50, p90=p90, p99=p99)
    if arm != BASE:
        figures = figures.model_copy(update=dict(overhead(mean_of([c.total for c in comparisons]))))
        figures.prefill = overhead(mean_of([c.phases["prefill"] for c in comparisons]))
        if decoding:
            figures.decode = overhead(mean_of([c.phases["decode"] for c, _ in decoding]))
    return figures


def overhead(estimate: Estimate) -> Overhead:
    interval = estimate.interval()
    return Overhead(
        overhead_pct=round(estimate.value, 3),
        overhead_ci_pct=interval and (round(interval[0], 3), round(interval[1], 3)),
        verdict=estimate.verdict(),
    )


def _metrics(base: ArmFigures, adapter: ArmFigures, tokens: float | None) -> Metrics:
    total = adapter.total_time
    return Metrics(
        inference_overhead_pct=adapter.overhead_pct,
        inference_overhead_ci_pct=adapter.overhead_ci_pct,
        inference_time=total,
        base_inference_time=base.total_time,
        time_per_token=significant(total / tokens) if total and tokens else None,
        generated_tokens=tokens,
    )


def _sampling(
    settings: BenchmarkConfig, measured: Measurements, arms: dict[str, Arm]
) -> Sampling | None:
    if not measured.generations:
        return None
    reached = None
    if aim := settings.precision_pct:
        intervals = [arm.overhead_ci_pct for arm in arms.values() if arm.overhead_pct is not None]
        reached = all(ci and (ci[1] - ci[0]) / 2 <= aim + 0.001 for ci in intervals)
    return Sampling(
        generations=len(measured.generations),
        timed_s=round(sum(g.total(arm) for g in measured.generations for arm in g.arms), 2),
        stopped_by=measured.stopped_by,
        precision_reached=reached,
    )


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return significant(fmean(known)) if known else None


def _highest(values: Iterable[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)
