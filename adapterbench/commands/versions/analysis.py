"""What changed in one experiment, and whether that is a regression."""

from collections.abc import Iterator
from statistics import fmean

from adapterbench.analysis.warnings import trend_warnings
from adapterbench.commands.versions.events import (
    NEW,
    OLD,
    SIDES,
    Lacking,
    OutputsCompared,
    SideFailed,
    SideWeighed,
    Unimportable,
    Unmergeable,
)
from adapterbench.commands.versions.pairing import VersionRun, import_error
from adapterbench.files import MIB
from adapterbench.schema.events import Measurements
from adapterbench.schema.sections import IntervalParts, OutputDifference
from adapterbench.schema.versions import ExperimentChange, PeakChange, VersionChange
from adapterbench.stats.estimate import Estimate, mean_of, significant
from adapterbench.stats.overhead import paired_times
from adapterbench.stats.ruling import Ruling

# A change in the peak counts if it is over both. The peak is exact, so they allow for no noise.
_MEMORY_PCT = 1.0
_MEMORY_MIB = 1.0
# An operation (inject, load or merge) has regressed if it is slower by over both. They are wide,
# since an operation happens once, and its time scatters more.
_OPERATION_PCT = 25.0
_OPERATION_S = 0.05
_OUTPUT_NAMES = {
    "unmerged": "the output",
    "merged": "the merged output",
    "generating": "the generated output",
    "loss": "the loss",
    "gradients": "the gradients",
}


def change_of(run: VersionRun, comparisons: int = 1, threshold: float = 1.0) -> ExperimentChange:
    """Returns what changed in one experiment, and whether that is a regression.

    The overall interval is widened, so that those of `comparisons` experiments hold together.
    """
    measured = run.measured
    experiment = run.experiment
    change = ExperimentChange(
        name=experiment.name,
        model_id=experiment.settings.model_id,
        warnings=[*experiment.warnings, *measured.warnings, *trend_warnings(measured)],
    )
    failed = measured.last(SideFailed)
    if unimportable := measured.last(Unimportable):
        change.skipped = import_error(unimportable, run.sources)
    elif lacking := measured.last(Lacking):
        name = run.sources[SIDES.index(lacking.side)].about.name
        change.skipped = f"the {lacking.side} PEFT, {name}, has no {lacking.what}"
    elif run.failure:
        change.error = run.failure.cause
        change.bad_input = run.failure.bad_input
    elif failed and failed.side == OLD:
        change.skipped = f"it runs only on the new PEFT. On the old one: {failed.reason}"
    elif failed:
        change.new_failure = failed.reason
    _add_outputs(change, measured)
    _add_memory(change, measured)
    _add_operations(change, measured)
    slower = _add_times(change, measured, comparisons, threshold)
    change.timed_s = round(run.timed_s, 2)
    change.add_ruling(Ruling(failures=tuple(_reasons(change, slower))))
    if not (change.regression or change.error or change.skipped):
        change.add_ruling(Ruling(doubts=tuple(_doubts(change, measured))))
    # What only the new PEFT has cannot have regressed, but what only the old one has is unjudged.
    if any(event.side == NEW for event in measured.of_kind(Lacking)):
        change.add_ruling(Ruling.could_not_tell(str(change.skipped)))
    return change


def _add_outputs(change: ExperimentChange, measured: Measurements) -> None:
    if compared := measured.last(OutputsCompared):
        change.outputs = dict(compared.by_form)
        known = [each.unchanged for each in change.outputs.values() if each.unchanged is not None]
        change.outputs_equal = all(known) if known else None
        change.gradients_equal = change.outputs.get("gradients", OutputDifference()).unchanged
    unmergeable = {event.side: event.reason for event in measured.of_kind(Unmergeable)}
    if list(unmergeable) == [NEW]:
        change.new_failure = change.new_failure or f"merging: {unmergeable[NEW]}"
    elif list(unmergeable) == [OLD]:
        change.warnings.append("Only the new PEFT can merge it, so merges were not compared.")


def _add_memory(change: ExperimentChange, measured: Measurements) -> None:
    weighed = {event.side: event for event in measured.of_kind(SideWeighed)}
    if len(weighed) == len(SIDES):
        old = weighed[OLD].peak_bytes / MIB
        new = weighed[NEW].peak_bytes / MIB
        change.counts = {side: event.counts for side, event in weighed.items()}
        change.peak_memory = PeakChange(
            old_mb=round(old, 2),
            new_mb=round(new, 2),
            change_pct=round(100 * (new / old - 1), 3),
            changed=abs(new - old) > max(_MEMORY_MIB, old * _MEMORY_PCT / 100),
        )


def _add_operations(change: ExperimentChange, measured: Measurements) -> None:
    rounds = [event.generation for event in measured.timed("operations")]
    for paired in paired_times(rounds, NEW, OLD).values():
        for name, estimate in paired.phases.items():
            change.operations[name] = _time_change(estimate, paired.times[name])


def _add_times(
    change: ExperimentChange, measured: Measurements, comparisons: int, threshold: float
) -> bool:
    """Adds the change in time, overall and by phase. Returns whether it is a regression."""
    if not measured.generations:
        return False
    categories = list(paired_times(measured.generations, NEW, OLD).values())
    for phase in dict.fromkeys(phase for paired in categories for phase in paired.phases):
        with_phase = [paired for paired in categories if phase in paired.phases]
        estimate = mean_of([paired.phases[phase] for paired in with_phase])
        change.phases[phase] = _time_change(estimate, fmean(p.times[phase] for p in with_phase))
    estimate = mean_of([paired.total for paired in categories])
    new_time = fmean(paired.total_time for paired in categories)
    for key, value in _time_change(estimate, new_time, comparisons):
        setattr(change, key, value)
    change.change_parts = IntervalParts.of(estimate)
    change.generations = len(measured.generations)
    return estimate.as_change(comparisons).is_regression(threshold)


def _time_change(estimate: Estimate, new_time: float, comparisons: int = 1) -> VersionChange:
    found = VersionChange(
        old_time=significant(new_time / (1 + estimate.value / 100)),
        new_time=significant(new_time),
    )
    found.set_change(estimate.as_change(comparisons))
    return found


def _reasons(change: ExperimentChange, slower: bool) -> Iterator[str]:
    """Yields each reason why the change is a regression."""
    if change.new_failure:
        yield f"it now fails: {change.new_failure}"
    if slower:
        yield f"it takes {change.change_pct:.1f}% longer"
    for kind, difference in change.outputs.items():
        if difference.unchanged is False:
            size = difference.max_logit_difference
            extent = f", by up to {size:.2g} in a logit" if size else ""
            yield f"{_OUTPUT_NAMES[kind]} changed for the same weights{extent}"
            break
    peak = change.peak_memory
    if peak and peak.changed and peak.change_pct > 0:
        yield f"its tensors peak at {peak.new_mb:,.1f} MiB, up from {peak.old_mb:,.1f}"
    for name, times in change.operations.items():
        old = times.old_time or 0.0
        new = times.new_time or 0.0
        clearly_slower = times.change_ci_pct and times.change_ci_pct[0] > _OPERATION_PCT
        if clearly_slower and new - old > _OPERATION_S:
            yield f"to {name} takes {new:.2f} s, up from {old:.2f}"


def _doubts(change: ExperimentChange, measured: Measurements) -> Iterator[str]:
    """Yields what was measured on both sides, and yet cannot be judged."""
    if measured.generations and change.change_ci_pct is None:
        yield "there are too few samples for an interval on its time"
    if change.outputs and change.outputs_equal is None:
        yield "its outputs could not be compared"
