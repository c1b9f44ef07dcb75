"""The figures of `compare`: each adapter against the base and against the first."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from adapterbench.analysis.training import training_figures
from adapterbench.answers.gates import Limits, answers_are_no_worse
from adapterbench.answers.scores import clearly_better, scores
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
from adapterbench.stats.ruling import Ruling
from adapterbench.stats.samples import Generation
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
    arms = [
        _against_the_base(spec, without_local_paths(source, experiment.root), info)
        for spec, source in zip(experiment.arms[1:], options.sources, strict=True)
    ]
    ran = [arm for arm in arms if not arm.error]
    reference = ran[0].name if ran else None
    found = Comparison(reference=reference, threshold=options.threshold, candidates=arms)
    result.comparison = found
    if experiment.trains:
        result.training = training_figures(experiment, measured)
    if reference is None:
        return
    generations = measured.generations
    is_timed = bool(generations) and reference in generations[0].arms
    for arm in ran:
        for key, value in scores(info, arm.name, reference):
            setattr(arm, key, value)
        if is_timed:
            _add_change_in_time(arm, reference, generations, among=len(ran) - 1)
            arm.regression = bool(arm.change and arm.change.is_regression(options.threshold))
    if result.run_info.status is not BenchmarkStatus.SUCCESS:
        return

    ruling = _judge_all(arms, experiment, info)
    found.passed = ruling.as_json
    found.could_not_tell = list(ruling.doubts)
    race = Race(ran, generations, info)
    for arm in ran:
        arm.beaten_by = [
            other.name
            for other in ran
            if clearly_better(info, other.name, arm.name)
            and race.verdict(other.name, arm.name) == "faster"
        ]
    found.choice, found.advice = advise(ran, race, info)
    if info.unit == "tokens" and not (experiment.examples or info.answers or experiment.trains):
        found.advice += " To weigh quality too, add --set dataset=FILE, with answers in it."


def _add_change_in_time(
    arm: ComparedAdapter, reference: str, generations: Sequence[Generation], among: int
) -> None:
    if arm.name == reference:
        arm.set_change(Change(0, (0, 0)))
        return
    estimate = overall(generations, arm.name, reference)
    arm.set_change(estimate.as_change(among))
    arm.change_parts = IntervalParts.of(estimate)


def _judge_all(
    arms: Sequence[ComparedAdapter], experiment: Experiment, info: GenerationInfo
) -> Ruling:
    """Holds each arm to the gates, notes the ruling on it, and returns the ruling on all."""
    options = experiment.options_as(CompareOptions)
    first = arms[0]
    is_gate = options.threshold is not None
    rulings = []
    for arm in arms:
        if not arm.error:
            arm.add_ruling(options.limits.judge(info, arm.name, options.limits.figures))
            if is_gate and arm is not first:
                arm.add_ruling(_against_the_first(arm, first, experiment, info))
        # The gate is for the others, so that a change can pass which lifts the first to a limit.
        if is_gate and arm is first:
            continue
        doubts = tuple(f"{arm.name}: {doubt}" for doubt in arm.could_not_tell)
        rulings.append(Ruling.no(arm.error) if arm.error else replace(arm.ruling, doubts=doubts))
    return Ruling.all_of(rulings)


def _against_the_first(
    arm: ComparedAdapter, first: ComparedAdapter, experiment: Experiment, info: GenerationInfo
) -> Ruling:
    """Judges an arm against the first in all but its time, which has been judged already."""
    if _is_broken(arm, info):
        return Ruling.no("its outputs are not finite, or its answers cannot be scored")
    if first.error or _is_broken(first, info):
        return Ruling.could_not_tell(f"there is no reference, since {first.name} does not work")
    ruling = answers_are_no_worse(info, arm.name, info, first.name)
    if not (experiment.scoring.answers_only or arm.change_ci_pct):
        ruling &= Ruling.could_not_tell("there are too few samples for an interval on its time")
    return ruling


def _is_broken(arm: ComparedAdapter, info: GenerationInfo) -> bool:
    lacks_loss = info.answers is not None and arm.name not in info.answers.losses
    return lacks_loss or info.quality_of(arm.name).is_not_finite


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
