"""The figures of `serving`."""

import math
from collections.abc import Sequence
from statistics import fmean, median

from adapterbench.analysis.figures import overhead
from adapterbench.analysis.raw import significant
from adapterbench.experiment.jsonfile import MIB
from adapterbench.schema.explanation import (
    MERGED_IN_PLACE,
    OPERATIONS,
    AdapterCountFigures,
    BreakEven,
    Duration,
    Merging,
    MixedBatch,
    Serving,
    arm_with,
)
from adapterbench.schema.messages import Measurements
from adapterbench.schema.result import ArmResult, GenerationInfo
from adapterbench.stats.compare import compare
from adapterbench.stats.estimate import mean_of
from adapterbench.stats.samples import BASE, DECODE
from adapterbench.studies.explain.events import (
    Loaded,
    Mixed,
    MixedTimed,
    OperationTimed,
    Unsupported,
    of_kind,
)

# The least and the most of six samples hold their true median 97 times in 100.
REPEATS = 6


def serving_of(counts: Sequence[int], measured: Measurements, figures: GenerationInfo) -> Serving:
    unsupported = {own.what: own.reason for own in of_kind(Unsupported, measured.study_events)}
    merging = _merging(measured, figures.arms.get(MERGED_IN_PLACE, ArmResult()))
    loaded = []
    for count in counts:
        own = _figures_for(count, figures.arms.get(arm_with(count), ArmResult()), measured)
        if not own.skipped:
            for name in OPERATIONS:
                own.operations[name] = _duration(name, count, measured, unsupported.get(name))
            merge, unmerge = own.operations["merge"], own.operations["unmerge"]
            own.merge_pays_from = break_even([merge], merging)
            own.merge_and_unmerge_pay_from = break_even([merge, unmerge], merging)
        loaded.append(own)
    mixed = _mixed_batch(measured, unsupported.get("mixed_batch"))
    return Serving(loaded=loaded, merging=merging, mixed_batch=mixed)


def break_even(costs: Sequence[Duration], merging: Merging) -> BreakEven | None:
    """Its range sets each end of the costs against the opposite end of the saving."""
    if not all(cost.time for cost in costs) or not merging.saved_time or merging.saved_time < 0:
        return None
    found = BreakEven(volume=_up(sum(cost.time or 0 for cost in costs) / merging.saved_time))
    bounds = [cost.time_ci for cost in costs if cost.time_ci]
    if merging.saved_time_ci and len(bounds) == len(costs):
        least, most = merging.saved_time_ci
        found.low = _up(sum(low for low, _ in bounds) / most)
        found.high = _up(sum(high for _, high in bounds) / least) if least > 0 else None
    return found


def _up(volume: float) -> int:
    return max(math.ceil(round(volume, 6)), 1)


def _figures_for(count: int, arm: ArmResult, measured: Measurements) -> AdapterCountFigures:
    found = AdapterCountFigures(
        **dict(arm.overhead()),
        adapters=count,
        skipped=arm.skipped,
        decode=arm.decode,
    )
    for own in of_kind(Loaded, measured.study_events):
        if own.adapters == count and not arm.skipped:
            found.size_per_adapter_mb = round(own.tensors / MIB, 4)
            found.ram_per_adapter_mb = _mib(own.ram)
            found.accelerator_per_adapter_mb = _mib(own.accelerator)
    return found


def _mib(size: float | None) -> float | None:
    """Small adapters may fit in memory that the process held already, and then show nothing."""
    return round(size / MIB, 3) if size and size > 0 else None


def _duration(name: str, count: int, measured: Measurements, skipped: str | None) -> Duration:
    times = [
        significant(own.seconds)
        for own in of_kind(OperationTimed, measured.study_events)
        if (own.operation, own.adapters) == (name, count)
    ]
    if not times:
        return Duration(skipped=skipped)
    bounds = (min(times), max(times)) if len(times) >= REPEATS else None
    return Duration(time=significant(median(times)), time_ci=bounds, times=times)


def _merging(measured: Measurements, arm: ArmResult) -> Merging:
    """The seconds saved on each token after the first, or on each unit of another task."""
    if arm.overhead_pct is None:
        return Merging(skipped=arm.skipped)
    generations = [generation.against("adapter") for generation in measured.generations]
    changes, unmerged = compare(generations, MERGED_IN_PLACE), compare(generations, BASE)
    loads, tokens = measured.work.by_category, {g.category: g.tokens or 1 for g in generations}
    if decoding := [name for name, own in changes.items() if DECODE in own.phases]:
        change = mean_of([changes[name].phases[DECODE] for name in decoding])
        paces = [
            unmerged[name].times[DECODE] / (loads[name].delivers * (1 - 1 / tokens[name]))
            for name in decoding
        ]
    else:
        change = mean_of([own.total for own in changes.values()])
        paces = [own.total_time / loads[name].delivers for name, own in unmerged.items()]

    def saved(percent: float) -> float:
        return significant(-percent / 100 * fmean(paces))

    bounds = change.interval()
    return Merging(
        saved_time=saved(change.value),
        saved_time_ci=bounds and (saved(bounds[1]), saved(bounds[0])),
    )


def _mixed_batch(measured: Measurements, skipped: str | None) -> MixedBatch:
    checked = of_kind(Mixed, measured.study_events)
    if not checked:
        return MixedBatch(skipped=skipped)
    found = MixedBatch(**vars(checked[0]))
    if generations := [own.generation for own in of_kind(MixedTimed, measured.study_events)]:
        (mixed,), (uniform,) = (compare(generations, arm).values() for arm in ("mixed", BASE))
        found = found.model_copy(update=dict(overhead(mixed.total)))
        found.uniform_time = significant(uniform.total_time)
        found.mixed_time = significant(mixed.total_time)
        found.phases = {name: overhead(own) for name, own in mixed.phases.items()}
    return found
