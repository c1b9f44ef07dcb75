"""The figures of `compare`: each adapter against the base and against the first."""

from collections.abc import Iterator
from dataclasses import dataclass

from adapterbench.analysis.training import training_figures
from adapterbench.answers.gates import Limits, worse_answers
from adapterbench.answers.scores import change_in_loss, change_in_matches, clearly_better, scores
from adapterbench.commands.compare.advice import Race, advise
from adapterbench.experiment.arms import ArmSpec
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.methods import method_name
from adapterbench.schema.commands import ComparedAdapter, Comparison
from adapterbench.schema.events import Measurements
from adapterbench.schema.generation import GenerationInfo
from adapterbench.schema.result import BenchmarkStatus, Result
from adapterbench.schema.sections import IntervalParts
from adapterbench.stats.change import Change
from adapterbench.stats.overhead import overall
from adapterbench.storage.fingerprint import without_local_paths


@dataclass(frozen=True)
class CompareOptions:
    sources: list[str]
    """Where each adapter comes from, as the user would type it."""
    threshold: float | None
    """The percent by which an arm may be slower than the reference, if `--threshold` is given."""
    limits: Limits


def analyse(experiment: Experiment, measured: Measurements, result: Result) -> None:
    info = result.generation_info
    options = experiment.options_as(CompareOptions)
    threshold = options.threshold
    arms = [
        _against_the_base(spec, without_local_paths(source, experiment.root), info)
        for spec, source in zip(experiment.arms[1:], options.sources, strict=True)
    ]
    reference = next((arm.name for arm in arms if not arm.error), None)
    found = Comparison(reference=reference, threshold=threshold, candidates=arms)
    result.comparison = found
    generations = measured.generations
    if experiment.trains:
        result.training = training_figures(experiment, measured)
    if not (reference and generations and reference in generations[0].arms):
        return
    timed = [arm for arm in found.candidates if not arm.error]
    is_done = result.run_info.status is BenchmarkStatus.SUCCESS
    for arm in timed:
        if arm.name == reference:
            change = Change(0, (0, 0))
        else:
            estimate = overall(generations, arm.name, reference)
            change = estimate.as_change(among=len(timed) - 1)
            arm.change_parts = IntervalParts.of(estimate)
        arm.set_change(change)
        for key, value in scores(info, arm.name, reference):
            setattr(arm, key, value)
        if is_done:
            arm.reasons = list(_failings(arm, experiment, info, reference))
        arm.regression = change.is_regression(threshold) or bool(arm.reasons)

    race = Race(timed, generations, info)
    for arm in timed:
        arm.beaten_by = [
            other.name
            for other in timed
            if clearly_better(info, other.name, arm.name)
            and race.verdict(other.name, arm.name) == "faster"
        ]
    if is_done:
        found.choice, found.advice = advise(timed, race, info)
        if info.unit == "tokens" and not (experiment.examples or info.answers or experiment.trains):
            found.advice += " To weigh quality too, add --set dataset=FILE, with answers in it."


def _failings(
    arm: ComparedAdapter, experiment: Experiment, info: GenerationInfo, reference: str
) -> Iterator[str]:
    """Yields each reason, other than its time, why the arm is a regression."""
    options = experiment.options_as(CompareOptions)
    limits = options.limits
    yield from limits.broken_by(arm)
    yield from (f"it has no {key} to hold to the limit" for key in limits.unmeasured(arm))
    if options.threshold is not None:
        loss = change_in_loss(info, arm.name, info, reference)
        matches = change_in_matches(info, arm.name, info, reference)
        yield from worse_answers(loss, matches)
        if arm.answer_loss is None and scores(info, reference).answer_loss is not None:
            yield "its answer loss is not finite"


def _against_the_base(spec: ArmSpec, source: str, info: GenerationInfo) -> ComparedAdapter:
    arm = info.arms[spec.name]
    return ComparedAdapter(
        name=spec.name,
        source=source,
        method=method_name(spec.adapter.config) if spec.adapter else None,
        error=arm.skipped,
        overhead_pct=arm.overhead_pct,
        overhead_ci_pct=arm.overhead_ci_pct,
        adapter_size_mb=arm.adapter.size_mb if arm.adapter else None,
        peak_ram_memory_mb=arm.peak_ram_memory_mb,
        peak_accelerator_memory_mb=arm.peak_accelerator_memory_mb,
    )
