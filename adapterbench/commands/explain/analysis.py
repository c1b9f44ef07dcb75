"""The figures of `explain`: where the lockstep overhead lies, and what each remedy gains."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Literal

from adapterbench.commands.explain import events
from adapterbench.commands.explain.attribution import Attribution, Groups, by_layer, by_type
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.causes import (
    Bound,
    Counts,
    Explanation,
    Operator,
    Part,
    PhaseSplit,
    Remedy,
    Split,
)
from adapterbench.schema.events import Measurements
from adapterbench.schema.generation import GenerationInfo
from adapterbench.schema.result import Result
from adapterbench.schema.sections import Overhead
from adapterbench.stats.change import judge
from adapterbench.stats.estimate import Estimate, difference, mean_of, significant
from adapterbench.stats.overhead import overall, paired_times
from adapterbench.stats.samples import BASE

_MOST_OPERATORS = 8
# Arithmetic or dispatch is named as the one cause if it has at least this share of the time.
_MOSTLY = 2 / 3


def analyse(experiment: Experiment, measured: Measurements, result: Result) -> None:
    modules = measured.last(events.InstrumentedModules)
    figures = result.generation_info
    subject = experiment.subject
    kind: Literal["adapted", "base"] | None = None
    if modules:
        kind = "adapted" if modules.adapted else "base"
    found = Explanation(
        modules=kind,
        remedies={
            name: _remedy(name, arm.variant_of, measured, figures)
            for name, arm in figures.arms.items()
            if arm.variant_of
        },
        trace=next((trace.path for trace in measured.of_kind(events.Traced)), None),
    )
    result.explanation = found
    if not (measured.generations and subject):
        return
    comparisons = paired_times(measured.generations, subject).values()
    phases = list(dict.fromkeys(phase for paired in comparisons for phase in paired.phases))
    watched = measured.timed(events.ATTRIBUTION)
    names = modules.names if modules else []
    # A pass that was cut short before its last category cannot be set against the whole.
    if len({each.generation.category for each in watched}) < len(comparisons):
        watched = []
    whole, inside = events.whole_and_inside(watched)
    total = mean_of([paired.total for paired in comparisons])
    found.total = _split(total, Attribution(whole, inside, phases, subject), names)
    for phase in phases:
        lockstep = mean_of(
            [paired.phases[phase] for paired in comparisons if phase in paired.phases]
        )
        attribution = Attribution(whole, inside, [phase], subject)
        split = PhaseSplit(**dict(_split(lockstep, attribution, names)))
        found.phases[phase] = split
        steps = {g.category: len(g.times.get(phase, {}).get(BASE, ())) for g in whole}
        counted = [count for count in measured.of_kind(events.Counted) if count.phase == phase]
        profiled = {
            event.category: event
            for event in measured.of_kind(events.Profiled)
            if event.phase == phase
        }
        step_times = {c: time / steps[c] for c, time in attribution.base_times().items()}
        if profiled and profiled.keys() == step_times.keys():
            _add_work(split, counted, profiled, steps)
            # torch's profiler sees only how long MPS took to queue an operator.
            if result.run_info.hardware.device != "mps":
                _add_bound(split, profiled, step_times, adapted=found.modules == "adapted")


def _split(lockstep: Estimate, attribution: Attribution, names: Sequence[str]) -> Split:
    """Splits the overhead that lockstep measured among the modules, by type and by layer."""
    split = Split.of(lockstep.as_change())
    if not names:
        return split
    attributed = attribution.part(range(len(names)))
    if attributed is None:
        return split

    def part(estimate: Estimate, modules: int | None = None) -> Part:
        change = estimate.as_change()
        return Part(
            overhead_pct=change.value,
            overhead_ci_pct=change.interval,
            # A share means nothing unless the overhead is clearly above zero.
            share=round(estimate.value / lockstep.value, 4) if split.verdict == "slower" else None,
            modules=modules,
        )

    def parts(groups: Groups) -> dict[str, Part]:
        estimates = ((name, attribution.part(members)) for name, members in groups.items())
        return {
            name: part(added, len(groups[name]))
            for name, added in estimates
            if added and added.value
        }

    split.attributed = part(attributed, len(names))
    split.unattributed = part(difference(attributed, lockstep))
    split.by_module_type = parts(by_type(names))
    split.by_layer = parts(by_layer(names))
    return split


def _add_work(
    split: PhaseSplit,
    counted: Sequence[events.Counted],
    profiled: Mapping[str, events.Profiled],
    steps: Mapping[str, int],
) -> None:
    """Fills in the phase's counts and operators, as means over the categories."""
    base, extra, per_unit = [], [], []
    for count in counted:
        profile = profiled[count.category]
        calls = sum(calls for calls, _ in profile.operators.values())
        base.append({**count.base, "operator_calls": profile.base_calls})
        extra.append({**count.extra, "operator_calls": calls})
        per_unit.append({k: v * steps[count.category] / count.volume for k, v in extra[-1].items()})
    split.base_per_step = _mean_counts(base)
    split.extra_per_step = _mean_counts(extra)
    split.extra_per_unit = _mean_counts(per_unit)
    casts = [count.casts for count in counted]
    split.casts = {
        key: _mean(casts, key) for key in sorted({key for by_kind in casts for key in by_kind})
    }
    shapes = [count.largest_rebuilt for count in counted if count.largest_rebuilt is not None]
    split.largest_rebuilt = list(max(shapes, key=math.prod)) if shapes else None
    operators = {}
    for name in sorted({name for each in profiled.values() for name in each.operators}):
        by_category = [each.operators.get(name, (0, 0)) for each in profiled.values()]
        operators[name] = Operator(
            calls=round(fmean(calls for calls, _ in by_category), 2),
            time=round(fmean(seconds for _, seconds in by_category), 6),
        )
    dearest = sorted(operators, key=lambda name: -operators[name].time)
    called_more = [name for name in dearest if operators[name].calls > 0]
    split.operators = {name: operators[name] for name in called_more[:_MOST_OPERATORS]}


def _mean_counts(rows: Sequence[Mapping[str, float]]) -> Counts:
    return Counts(**{key: _mean(rows, key) for key in Counts.model_fields})


def _mean(rows: Sequence[Mapping[str, float]], key: str) -> float:
    return round(fmean(row.get(key, 0) for row in rows), 3)


def _add_bound(
    split: PhaseSplit,
    profiled: Mapping[str, events.Profiled],
    step_times: Mapping[str, float],
    adapted: bool,
) -> None:
    """Fills in whether the cost inside the modules is arithmetic or dispatch, if there is one.

    Arithmetic is the time spent on large tensors. Dispatch is the cost of calling operators at all.
    """
    inside = split.attributed
    if not inside:
        return
    lowest = inside.overhead_ci_pct[0] if inside.overhead_ci_pct else inside.overhead_pct
    if lowest <= 0:
        return
    # Where no module is adapted, the same code runs on larger tensors. Each operator's time then
    # differs by less than its noise, and only the further calls can be told apart.
    known = fmean(
        100 * (profile.arithmetic if adapted else profile.calling) / step_times[category]
        for category, profile in profiled.items()
    )
    share = min(max(known / inside.overhead_pct, 0.0), 1.0)
    split.arithmetic_share = round(share if adapted else 1 - share, 2)
    split.bound = _bound(split.arithmetic_share)


def _bound(arithmetic: float) -> Bound:
    if arithmetic >= _MOSTLY:
        return "arithmetic"
    return "dispatch" if 1 - arithmetic >= _MOSTLY else "both"


def _remedy(name: str, original: str, measured: Measurements, figures: GenerationInfo) -> Remedy:
    arm = figures.arms[name]
    if arm.overhead_pct is None:
        return Remedy(skipped=arm.skipped)
    change = overall(measured.generations, name, original).as_change()
    quality = (figures.quality or {}).get(name)
    bounds = change.interval
    return Remedy(
        # Negating a change of zero would give -0.0, and subtracting it does not.
        gain_pct=significant(0.0 - change.value),
        gain_ci_pct=(-bounds[1], -bounds[0]) if bounds else None,
        verdict=judge(change),
        left=Overhead.of(arm.overhead),
        output=quality.against_adapter if quality else None,
    )
