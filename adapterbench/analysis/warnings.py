"""Warnings that follow from the samples themselves, each with what to do next."""

from collections.abc import Iterator, Sequence

from adapterbench.answers.scores import examples_in
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.events import TIMING, TRAFFIC, Measurements, Timed
from adapterbench.schema.generation import ArmResult, GenerationInfo, Quality
from adapterbench.schema.sections import EQUAL_WITHIN
from adapterbench.stats import trends
from adapterbench.stats.disturbance import waits_for_itself
from adapterbench.stats.estimate import Estimate
from adapterbench.stats.samples import BASE, Generation
from adapterbench.stats.stopping import BUDGETS_BY_NEED, TO_RANK

# A step time has drifted if the two halves of a run differ by this factor.
_DRIFT_RATIO = 1.25
# Warm-up was too short if the first round's steps take this many times as long as later ones.
_COLD_START_RATIO = 1.3


def advise(experiment: Experiment, measured: Measurements, figures: GenerationInfo) -> list[str]:
    """Returns all the warnings that a run's samples and figures call for."""
    if not figures.sampling:
        return [*_cut_off_warnings(figures), *trend_warnings(measured)]
    return [
        *_cut_off_warnings(figures),
        *_output_warnings(experiment, figures),
        *_unread_token_warnings(figures),
        *_sampling_warnings(experiment, measured, figures),
        *trend_warnings(measured),
    ]


def _cut_off_warnings(figures: GenerationInfo) -> Iterator[str]:
    """Warns of an adapter's outputs that were cut off. A base that writes on is no surprise."""
    cut_off = figures.matches.cut_off if figures.matches else {}
    counts = [f"{count} of {arm}" for arm, count in cut_off.items() if count and arm != BASE]
    if counts:
        yield (
            f"Of {examples_in(figures)} outputs, {', '.join(counts)} ran into the token limit "
            "or the end of the context, and were marked as they stood. Raise answer_max_tokens."
        )


def _output_warnings(experiment: Experiment, figures: GenerationInfo) -> Iterator[str]:
    for arm in experiment.arms[1:]:
        if (quality := (figures.quality or {}).get(arm.name)) is None:
            continue
        saved = arm.adapter if arm.adapter and arm.adapter.weights and not arm.form_of else None
        # An activated LoRA does nothing until its tokens come, and has a warning of its own.
        if saved and _exactly_equal(quality) and not saved.config.get("alora_invocation_tokens"):
            cause = "Were they saved before training?"
            if saved.config.get("lora_alpha") == 0:
                cause = "Its lora_alpha is 0, which switches them off. Set the one of its training."
            yield f"The saved weights of {arm.name} leave the output unchanged. {cause}"
        if quality.is_not_finite:
            yield (
                f"The outputs of {arm.name} or the base are not finite, so it has no quality "
                "figures. Check the weights, or use a wider dtype."
            )
        drift = quality.against_adapter
        if arm.transform == "merged" and drift and drift.unchanged is False:
            if drift.top1_agreement is None:
                extent = f"the relative difference is {drift.relative_difference or 0:.2g}"
            else:
                extent = (
                    f"top-1 agreement is {drift.top1_agreement:.1%} and KL divergence "
                    f"{drift.kl_divergence:.2g}"
                )
            yield (
                f"Merging changes the output: against the unmerged adapter, {extent}. Deploy it "
                "unmerged, or merge it into untied float32 weights and convert them afterwards."
            )


def _exactly_equal(quality: Quality) -> bool:
    """Returns whether the output equals the base's, by a stricter test than `unchanged`.

    In half precision, a small but real effect can lie within the rounding.
    """
    difference = quality.mean_logit_difference or quality.relative_difference or 0.0
    return bool(quality.unchanged) and difference < EQUAL_WITHIN


def _unread_token_warnings(figures: GenerationInfo) -> Iterator[str]:
    """Warns of virtual tokens that the model never reads.

    An older PEFT hands a prefix to transformers under a name that it no longer reads.
    """
    base = figures.arms[BASE].counts or {}
    for name, arm in figures.arms.items():
        has_tokens = arm.adapter and arm.adapter.peft_config.get("num_virtual_tokens")
        if (
            has_tokens
            and arm.counts
            and all(c.flops == base[p].flops for p, c in arm.counts.items())
        ):
            yield (
                f"The virtual tokens of {name} add no arithmetic, so the model never reads them "
                "and their overhead means nothing. This PEFT may be too old for this transformers."
            )


def _sampling_warnings(
    experiment: Experiment, measured: Measurements, figures: GenerationInfo
) -> Iterator[str]:
    aim = experiment.settings.precision_pct
    runs = experiment.settings.num_inference_runs
    allowance = measured.generations[0].allowance
    for name, arm in figures.arms.items():
        if arm.overhead is None:
            continue
        half = arm.overhead.half_width
        if half is None:
            is_out_of_time = measured.stopped_by == "time_budget_s"
            limit = "time_budget_s" if is_out_of_time else "num_inference_runs"
            yield f"Too few samples for an interval on {name}. Raise {limit}."
            continue
        if aim and not arm.overhead.is_as_precise_as(aim):
            noiseless = Estimate(arm.overhead.value, variance=0.0, allowance=allowance)
            floor = noiseless.half_width() or 0.0
            if floor >= aim:
                advice = (
                    f"Fresh runs differ by ±{floor:.2f} however long each is, so aim above that."
                )
            else:
                advice = "Raise time_budget_s."
            yield f"precision_pct={aim:g} was not reached: {name} is at ±{half:.2f}. {advice}"
    yield from _unranked_warnings(experiment, measured, figures)
    default_runs = experiment.layers[0].values["num_inference_runs"]
    asked_for_runs = runs != default_runs * experiment.longer_by
    timed = len({(generation.category, generation.prompt) for generation in measured.generations})
    prompts = sum(map(len, measured.prompts.values()))
    # The default prompts of a category are equal work, so only the user's own must all be timed.
    if timed < prompts and (experiment.settings.prompts_file or experiment.settings.dataset):
        yield f"time_budget_s ran out after {timed} of {prompts} prompts. Raise it to time all."
    elif measured.stopped_by == "time_budget_s" and not aim and asked_for_runs:
        done = len(measured.generations) / prompts
        yield (
            f"time_budget_s ran out after {done:.1f} of the {runs} runs in num_inference_runs. "
            "The interval allows for that. Raise time_budget_s for a tighter one."
        )


def _unranked_warnings(
    experiment: Experiment, measured: Measurements, figures: GenerationInfo
) -> Iterator[str]:
    """Warns if a suite stopped timing an adapter whose interval is too wide to rank it."""
    overhead = figures.arms.get(experiment.subject or "", ArmResult()).overhead
    if not experiment.is_timed_by_need or not overhead:
        return
    if overhead.is_as_precise_as(TO_RANK.at(overhead.value)):
        return
    too_wide = f"wider than {TO_RANK.points:g} points and {TO_RANK.share:.0%} of the overhead"
    if measured.stopped_by == "time_budget_s":
        budget_s = experiment.settings.time_budget_s
        assert budget_s, "only a run with a budget is stopped by it"
        yield (
            f"After the suite's limit of {BUDGETS_BY_NEED * budget_s:g} s, the interval is still "
            f"{too_wide}. Run it alone with --longer {2 * BUDGETS_BY_NEED}."
        )
    elif measured.stopped_by == "need":
        yield (
            f"The runs that replaced disturbed ones left the interval {too_wide}. "
            "Run it again with --force on a quiet machine."
        )


def trend_warnings(measured: Measurements) -> Iterator[str]:
    for purpose in dict.fromkeys(event.purpose for event in measured.of_kind(Timed)):
        generations = [event.generation for event in measured.timed(purpose)]
        if purpose == TIMING:
            yield from _warnings(generations)
        # A block of traffic takes as long as its schedule says, so its time shows no trend.
        elif len(generations[0].arms) > 1 and purpose != TRAFFIC:
            what = "loading and merging" if purpose == "operations" else purpose.replace("_", " ")
            yield from (f"In the timing of {what}: {text}" for text in _warnings(generations))


def _warnings(generations: Sequence[Generation]) -> Iterator[str]:
    """Warns of drift, competing threads and a cold start in the samples of one purpose."""
    arms = generations[0].arms
    reference, *others = arms
    drift = trends.speed_drift(generations, reference)
    if drift and not 1 / _DRIFT_RATIO < drift < _DRIFT_RATIO:
        subject = "The base's step time" if reference == BASE else f"The step time of {reference}"
        yield (
            f"{subject} drifted by {drift - 1:+.0%} during the run. Taking turns cancels "
            "that in the overheads, but not in the times. Look for throttling or other load."
        )
    for arm in others:
        for one, other in ((arm, reference), (reference, arm)):
            if waits_for_itself(generations, one, other):
                yield (
                    f"The threads of {one} waited for a core far more often than those of {other}, "
                    "so they compete. That counts as its cost. Try a lower num_threads."
                )
        if halves := trends.overhead_drift(generations, arm, reference):
            yield (
                f"The overhead of {arm} drifted from {halves[0]:+.1f}% to {halves[1]:+.1f}% during "
                "the run. Run it again on a quiet machine, with more warmup_runs."
            )
    cold = [
        arm
        for arm in arms
        if (trends.first_round_excess(generations, arm) or 0) > _COLD_START_RATIO
    ]
    if cold:
        yield (
            f"The first timed round of {' and '.join(cold)} was much slower than the rest, so "
            "warm-up may not have finished. Only the times can be affected. Raise warmup_runs, as "
            "in --set warmup_runs=3."
        )
