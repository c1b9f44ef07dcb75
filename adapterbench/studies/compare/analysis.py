"""The figures of `compare`: each candidate against the first, and against each other."""

import math
from collections.abc import Iterator
from functools import cache, partial

from adapterbench.analysis.answers import change_in_loss, change_in_matches, clearly_better, scores
from adapterbench.analysis.training import training_figures
from adapterbench.comparison.gates import Limits, worse_answers
from adapterbench.experiment import Experiment
from adapterbench.experiment.arms import ArmSpec
from adapterbench.experiment.methods import method_name
from adapterbench.schema.comparison import Candidate, Comparison
from adapterbench.schema.generation import GenerationInfo
from adapterbench.schema.messages import Measurements
from adapterbench.schema.result import Result
from adapterbench.schema.run import BenchmarkStatus
from adapterbench.schema.sections import IntervalParts
from adapterbench.stats.compare import overall
from adapterbench.stats.verdicts import Judgement, judge
from adapterbench.storage.fingerprint import without_local_paths
from adapterbench.studies.compare.advice import advise


def analyse(experiment: Experiment, measured: Measurements, result: Result) -> None:
    info = result.generation_info
    threshold = experiment.options["threshold"]
    candidates = [
        _against_the_base(arm, without_local_paths(source, experiment.root), info)
        for arm, source in zip(experiment.arms[1:], experiment.options["sources"], strict=True)
    ]
    reference = next((candidate.name for candidate in candidates if not candidate.error), None)
    found = Comparison(reference=reference, threshold=threshold, candidates=candidates)
    result.comparison = found
    generations = measured.generations
    if experiment.trains:
        result.training = training_figures(experiment, measured)
    if not (reference and generations and reference in generations[0].arms):
        return
    timed = [candidate for candidate in found.candidates if not candidate.error]
    estimate = cache(partial(overall, generations))

    def equal_work(arm: str, other: str) -> bool:
        """Returns whether two arms do the same work, as checkpoints of one training run do."""
        counts = info.arms[arm].counts
        return bool(counts) and counts == info.arms[other].counts

    def change(arm: str, other: str) -> Judgement:
        """Judges the time of one arm against that of another.

        The advice may rest on any pair, so these intervals hold for all pairs together.
        """
        judged = judge(estimate(arm, other), among=math.comb(len(timed), 2))
        # Equal counts settle what the times leave open. They overrule no clear difference.
        if judged.verdict == "unsure" and equal_work(arm, other):
            return judged._replace(verdict="same")
        return judged

    for candidate in timed:
        name = candidate.name
        if name == reference:
            judged = Judgement(change=0, interval=(0, 0), verdict="same", regression=False)
        else:
            judged = judge(estimate(name, reference), among=len(timed) - 1, threshold=threshold)
            candidate.change_parts = IntervalParts.of(estimate(name, reference))
        candidate.change_pct = judged.change
        candidate.change_ci_pct = judged.interval
        for key, value in scores(info, name, reference):
            setattr(candidate, key, value)
        if result.run_info.status is BenchmarkStatus.SUCCESS:
            candidate.reasons = list(_failings(candidate, experiment, info, reference))
        candidate.verdict = judged.verdict
        candidate.regression = judged.regression or bool(candidate.reasons)
        candidate.beaten_by = [
            other.name
            for other in timed
            if clearly_better(info, other.name, name)
            and change(other.name, name).verdict == "faster"
        ]
    if result.run_info.status is BenchmarkStatus.SUCCESS:
        found.choice, found.advice = advise(timed, change, info)
        if info.unit == "tokens" and not (experiment.examples or info.answers or experiment.trains):
            found.advice += " To weigh quality too, add --set dataset=FILE, with answers in it."


def _failings(
    candidate: Candidate, experiment: Experiment, info: GenerationInfo, reference: str
) -> Iterator[str]:
    """Yields each reason, other than its time, why the candidate is a regression."""
    limits: Limits = experiment.options["limits"]
    yield from limits.broken_by(candidate)
    yield from (f"it has no {key} to hold to the limit" for key in limits.unmeasured(candidate))
    if experiment.options["threshold"] is not None:
        loss = change_in_loss(info, candidate.name, info, reference)
        matches = change_in_matches(info, candidate.name, info, reference)
        yield from worse_answers(loss, matches)
        if candidate.answer_loss is None and scores(info, reference).answer_loss is not None:
            yield "its answer loss is not finite"


def _against_the_base(spec: ArmSpec, source: str, info: GenerationInfo) -> Candidate:
    arm = info.arms[spec.name]
    return Candidate(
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
