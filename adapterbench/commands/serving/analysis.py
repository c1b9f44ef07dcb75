"""The figures of `serving`."""

import math
from collections.abc import Sequence
from statistics import fmean, median

from adapterbench.commands.serving import events
from adapterbench.experiment.arms import ADAPTER
from adapterbench.experiment.experiment import Experiment
from adapterbench.files import MIB
from adapterbench.schema.causes import (
    AdapterCountFigures,
    BreakEven,
    Duration,
    Merging,
    MixedBatch,
    Serving,
)
from adapterbench.schema.events import Measurements
from adapterbench.schema.generation import ArmResult
from adapterbench.schema.result import Result
from adapterbench.schema.sections import Overhead
from adapterbench.stats.estimate import mean_of, significant
from adapterbench.stats.overhead import paired_times
from adapterbench.stats.samples import BASE, DECODE


def analyse(experiment: Experiment, measured: Measurements, result: Result) -> None:
    figures = result.generation_info
    unsupported = {event.what: event.reason for event in measured.of_kind(events.Unsupported)}
    merging = _merging(measured, figures.arms[events.MERGED_IN_PLACE])
    if merging.skipped:
        unsupported |= dict.fromkeys(["merge", "unmerge"], merging.skipped)
    loaded = []
    for count in experiment.settings.adapter_counts:
        row = _figures_for(count, figures.arms[events.arm_with(count)], measured)
        if not row.skipped:
            for name in events.OPERATIONS:
                row.operations[name] = _duration(name, count, measured, unsupported.get(name))
            merge, unmerge = row.operations["merge"], row.operations["unmerge"]
            row.merge_pays_from = break_even([merge], merging)
            row.merge_and_unmerge_pay_from = break_even([merge, unmerge], merging)
        loaded.append(row)
    mixed = _mixed_batch(measured, unsupported.get("mixed_batch"))
    result.serving = Serving(loaded=loaded, merging=merging, mixed_batch=mixed)


def break_even(costs: Sequence[Duration], merging: Merging) -> BreakEven | None:
    """Returns the volume, in units such as tokens, from which merging saves more than these cost.

    Its range sets each end of the costs against the opposite end of the saving.
    """
    if not all(cost.time for cost in costs) or not merging.saved_time or merging.saved_time < 0:
        return None
    total_cost = sum(cost.time or 0 for cost in costs)
    found = BreakEven(volume=_round_up(total_cost / merging.saved_time))
    bounds = [cost.time_ci for cost in costs if cost.time_ci]
    if merging.saved_time_ci and len(bounds) == len(costs):
        least, most = merging.saved_time_ci
        found.low = _round_up(sum(low for low, _ in bounds) / most)
        found.high = _round_up(sum(high for _, high in bounds) / least) if least > 0 else None
    return found


def _round_up(volume: float) -> int:
    """Rounds up to a whole number of at least 1, ignoring floating-point error."""
    return max(math.ceil(round(volume, 6)), 1)


def _figures_for(count: int, arm: ArmResult, measured: Measurements) -> AdapterCountFigures:
    found = AdapterCountFigures(
        **dict(Overhead.of(arm.overhead)), adapters=count, skipped=arm.skipped
    )
    found.decode = arm.decode
    for event in measured.of_kind(events.Loaded):
        if event.adapters == count and not arm.skipped:
            found.size_per_adapter_mb = round(event.tensors / MIB, 4)
            found.ram_per_adapter_mb = _mib(event.ram)
            found.accelerator_per_adapter_mb = _mib(event.accelerator)
    return found


def _mib(size: float | None) -> float | None:
    """Returns the bytes as MiB, or None if memory did not grow.

    Small adapters may fit in memory that the process held already, and then show nothing.
    """
    return round(size / MIB, 3) if size and size > 0 else None


def _duration(name: str, count: int, measured: Measurements, skipped: str | None) -> Duration:
    """Returns the median time of one operation with `count` adapters loaded."""
    rounds = [event.generation for event in measured.timed("operations")]
    steps = (g.times[name][ADAPTER] for g in rounds if g.size == count and name in g.times)
    # An operation is timed as one step of one slice.
    times = [significant(seconds) for [[seconds]] in steps]
    if not times:
        return Duration(skipped=skipped)
    bounds = (min(times), max(times)) if len(times) >= events.REPEATS else None
    return Duration(time=significant(median(times)), time_ci=bounds, times=times)


def _merging(measured: Measurements, arm: ArmResult) -> Merging:
    """Returns the seconds saved on each token after the first, or on each unit of another task."""
    if arm.overhead_pct is None or arm.variant_of is None:
        return Merging(skipped=arm.skipped)
    generations = measured.generations
    original = arm.variant_of
    changes = paired_times(generations, events.MERGED_IN_PLACE, original)
    unmerged = paired_times(generations, original, original)
    loads = measured.work.by_category
    tokens = {g.category: g.tokens or 1 for g in generations}
    decoding = [name for name, paired in changes.items() if DECODE in paired.phases]
    if decoding:
        change = mean_of([changes[name].phases[DECODE] for name in decoding])
        # The first token of each row comes from prefill, and so is left out.
        seconds_per_unit = [
            unmerged[name].times[DECODE] / (loads[name].delivers * (1 - 1 / tokens[name]))
            for name in decoding
        ]
    else:
        change = mean_of([paired.total for paired in changes.values()])
        seconds_per_unit = [
            paired.total_time / loads[name].delivers for name, paired in unmerged.items()
        ]

    def saved(percent: float) -> float:
        return significant(-percent / 100 * fmean(seconds_per_unit))

    bounds = change.interval()
    return Merging(
        saved_time=saved(change.value),
        saved_time_ci=(saved(bounds[1]), saved(bounds[0])) if bounds else None,
    )


def _mixed_batch(measured: Measurements, skipped: str | None) -> MixedBatch:
    checked = measured.last(events.MixedChecked)
    if not checked:
        return MixedBatch(skipped=skipped)
    found = checked.batch
    if generations := [event.generation for event in measured.timed("mixed_batch")]:
        # Only one category was timed.
        [mixed] = paired_times(generations, "mixed").values()
        [uniform] = paired_times(generations, BASE).values()
        found = found.model_copy(update=dict(Overhead.of(mixed.total.as_change())))
        found.uniform_time = significant(uniform.total_time)
        found.mixed_time = significant(mixed.total_time)
        found.phases = {
            name: Overhead.of(estimate.as_change()) for name, estimate in mixed.phases.items()
        }
    return found
