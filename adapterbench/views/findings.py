"""What a run found, in plain sentences, for the screen and the page."""

import shlex
from collections.abc import Iterable, Iterator

from adapterbench.analysis.headline import leading_arm
from adapterbench.analysis.memory import memory_over_base
from adapterbench.answers.scores import examples_in
from adapterbench.errors import program
from adapterbench.experiment.engine import engine_named
from adapterbench.schema.generation import ArmResult, GenerationInfo
from adapterbench.schema.result import Result
from adapterbench.schema.sections import EQUAL_WITHIN, Scores
from adapterbench.settings.config import ENGINES
from adapterbench.stats.change import Verdict, judge
from adapterbench.stats.samples import BASE
from adapterbench.storage.comparability import settings_of
from adapterbench.views import grids
from adapterbench.views.models import points_text
from adapterbench.views.text import (
    counted,
    interval,
    loss_change_text,
    number,
    overhead_text,
    percent,
    rough,
    share,
    some,
)

# How the sentence about an arm's time begins.
_SUBJECTS = {
    "adapter": "The adapter",
    "merged": "Merged, it",
    "control": "The control",
    "unquantized": "The unquantized model",
}


def about_arm(name: str, result: Result) -> Iterator[str]:
    """Yields the sentences that describe an arm, with the main finding first."""
    info = result.generation_info
    arm = info.arms[name]
    if arm.skipped:
        yield f"No {name} model: {arm.skipped.rstrip('.')}."
    if arm.overhead_pct is None:
        return
    quality = (info.quality or {}).get(name)
    against_adapter = quality.against_adapter if quality else None
    is_damaged = against_adapter is not None and against_adapter.unchanged is False
    if is_damaged:
        yield f"{grids.spoken(name)}, its output changes. {_output(name, info)}"
    yield _time(name, arm, info)
    if arm.verdict in ("slower", "faster") and _verdict_given_its_work(arm, info) == "same":
        yield "It runs the same operators as the base, so that difference is probably chance."
    if name == leading_arm(result)[0]:
        if len(arm.phases) > 1:
            parts = ", ".join(f"{key} {overhead_text(phase)}" for key, phase in arm.phases.items())
            yield f"{grids.spoken(parts)}."
        yield from _memory(name, result)
    if arm.verification and arm.verification.verified:
        yield "The server applies it as PEFT does, by a brief check of its log-probabilities."
    if not is_damaged and (output := _output(name, info)):
        yield output
    if quality and not (against_adapter and against_adapter.unchanged):
        yield from _scores(name, info)


def _scores(name: str, info: GenerationInfo) -> Iterator[str]:
    scores = info.quality_of(name)
    count = examples_in(info)
    examples = counted(count, "answer")
    if scores.score is not None:
        change = points_text(scores.score_change, scores.score_change_ci)
        yield f"It scores {share(scores.score)} on {examples}, {change} points from the base."
    if scores.exact_match is not None:
        change = points_text(scores.exact_match_change, scores.exact_match_change_ci)
        valid = "" if scores.valid_json is None else f" {share(scores.valid_json)} are valid JSON."
        is_exact = info.matches and info.matches.rule in (None, "exact", "chrf")
        yield (
            f"It gets {round(scores.exact_match * count)} of {examples} "
            f"{'exactly right' if is_exact else 'right'}, {change} points from the base.{valid}"
        )
    if fields := info.matches.fields.get(name) if info.matches else None:
        yield f"Right by field: {', '.join(f'{key} {value:.0%}' for key, value in fields.items())}."
    yield from _length_of_answers(scores, info)
    if scores.answer_loss is not None:
        yield (
            f"Its loss on {examples} is {scores.answer_loss:.3f}, a change of "
            f"{loss_change_text(scores)} from the base's."
        )
    if scores.forgetting is not None and not scores.unchanged:
        yield (
            f"Forgetting: its loss on general text is {scores.forgetting:+z.3f} from the base's, "
            "where 0 means that it forgot nothing."
        )


def _length_of_answers(scores: Scores, info: GenerationInfo) -> Iterator[str]:
    """Says how long the arm's answers are, which can matter more than what a token costs."""
    base = info.quality_of(BASE)
    if not (scores.answer_tokens and base.answer_tokens and info.matches):
        return
    text = f"Its answers take {scores.answer_tokens:.1f} tokens, "
    text += f"and the base's {base.answer_tokens:.1f}"
    if cut_off := info.matches.cut_off.get(BASE):
        text += f" or more, since {cut_off} of those ran into the limit"
    yield f"{text}."
    if scores.request_time and base.request_time:
        change = percent(100 * (scores.request_time / base.request_time - 1))
        yield (
            f"So a request takes about {rough(scores.request_time)} s, against "
            f"{rough(base.request_time)} s for the base ({change})."
        )


def warnings_once(results: Iterable[Result]) -> list[str]:
    """Returns each distinct warning once, after the names of the experiments that have it."""
    warned: dict[str, list[str]] = {}
    for result in results:
        for warning in result.run_info.warnings:
            warned.setdefault(warning, []).append(result.run_info.experiment_name or "")
    return [f"{some(names)}: {warning}" for warning, names in warned.items()]


def next_step(result: Result) -> str | None:
    """Returns advice on what to do after this run, if there is any."""
    info = result.generation_info
    arm = info.arms.get(info.subject or "", ArmResult())
    if arm.verdict == "unsure":
        return f"Next: for a tighter interval, run it with --longer {3 * result.run_info.longer}."
    if arm.verdict != "slower":
        return None
    free = [
        info.quality_of(name).against_adapter
        for name, form in info.arms.items()
        if form.variant_of and _verdict_given_its_work(form, info) in ("same", "faster")
    ]
    settings = settings_of(result)
    # An untrained adapter survives any merge, but merging into a quantized base erases training.
    proves_nothing = arm.adapter and arm.adapter.weights == "fresh" and _is_quantized(result)
    if not proves_nothing and any(drift and drift.unchanged for drift in free):
        return "Next: to lose the overhead, deploy it merged: model.merge_and_unload()."
    if not result.run_info.folder or settings["engine"] not in ENGINES:
        return None
    engine = engine_named(settings["engine"])
    folder = shlex.quote(result.run_info.folder.removeprefix("./"))
    is_unchecked = any(drift is None or drift.unchanged is not False for drift in free)
    if is_unchecked and engine.supports("ship"):
        how = f"To check the answers first: {program()} ship {folder}"
        return f"Next: merging would lose the overhead. {how}"
    if engine.supports("explain"):
        return f"Next: to see why it is slower: {program()} explain {folder}"
    return None


def _is_quantized(result: Result) -> bool:
    dtypes = result.meta_info.base_dtypes or []
    return any(dtype not in ("float32", "float16", "bfloat16") for dtype in dtypes)


def _does_the_bases_work(arm: ArmResult, info: GenerationInfo) -> bool:
    """Checks whether a form of the adapter, such as the merged one, runs as the base does."""
    return bool(arm.variant_of) and arm.does_the_work_of(info.arms[BASE])


def _verdict_given_its_work(arm: ArmResult, info: GenerationInfo) -> Verdict:
    """Returns the verdict on an arm's time, allowing for a form that does the base's work."""
    if arm.overhead is None:
        return "unsure"
    return judge(arm.overhead, equal_work=_does_the_bases_work(arm, info))


def _time(name: str, arm: ArmResult, info: GenerationInfo) -> str:
    subject = _SUBJECTS.get(name, name)
    value = arm.overhead_pct or 0.0
    if arm.overhead_ci_pct is None:
        return f"{subject} differs from the base by {percent(value)}. Too few steps to say more."
    verdict = _verdict_given_its_work(arm, info)
    if verdict == "unsure":
        low, high = arm.overhead_ci_pct
        extent = f"between {-low:.1f}% faster and {high:.1f}% slower than the base"
        return f"{subject} is {extent}: too noisy to tell."
    if verdict == "slower":
        claim = f"takes {value:.1f}% longer than the base"
    elif verdict == "faster":
        claim = f"takes {-value:.1f}% less time than the base"
    elif arm.verdict in ("slower", "faster", "unsure"):
        claim = f"does the same work as the base: {percent(value)}"
    else:
        claim = f"is as fast as the base: {percent(value)}"
    return f"{subject} {claim} (95% interval {interval(arm.overhead_ci_pct)})."


def _memory(name: str, result: Result) -> Iterator[str]:
    arm = result.generation_info.arms[name]
    size = result.meta_info.model_size.adapter_size_mb
    sentences = []
    if size and arm.adapter:
        # A model in memory counts as trained, even straight from get_peft_model().
        equals_the_base = result.generation_info.quality_of(name).unchanged
        is_trained = arm.adapter.weights == "trained" and not equals_the_base
        weights = "trained weights" if is_trained else "weights"
        sentences.append(f"Its {weights} take {number(size, 2)} MiB.")
    if found := memory_over_base(result, name):
        extra = f"{abs(found.extra):,.0f} {'more' if found.extra > 0 else 'less'} than the base's"
        against = extra if found.is_clear else "about the base's"
        sentences.append(f"Peak {found.kind} is {number(found.peak)} MiB, {against}.")
    if sentences:
        yield " ".join(sentences)


def _output(name: str, info: GenerationInfo) -> str | None:
    """Returns what to say of the arm's output, against the unmerged adapter's or the base's."""
    if (quality := (info.quality or {}).get(name)) is None:
        return None
    difference = quality.against_adapter or quality
    other = "unmerged" if quality.against_adapter else "base"
    if difference.unchanged is False and difference.top1_agreement is None:
        relative_difference = difference.relative_difference or 0
        distance = rough(100 * relative_difference)
        return f"Its {quality.compared} differ from the {other} model's by {distance}%."
    if difference.unchanged is False:
        agreement = share(difference.top1_agreement)
        what = quality.compared.removesuffix("s")
        text = f"It predicts the same {what} as the {other} model {agreement} of the time."
        adapter = info.arms[name].adapter
        if adapter and adapter.weights == "fresh":
            text += " It is untrained, so that says nothing of the method."
        return text
    if difference.unchanged is None and difference.is_finite:
        return (
            f"Its output is close to the {other} model's. To tell whether the rest is only "
            "rounding, run it with --set dtype=float32."
        )
    logit_difference = difference.mean_logit_difference or 0
    if difference.unchanged and logit_difference > EQUAL_WITHIN:
        return f"Its output equals the {other} model's, within the rounding of its dtype."
    if difference.unchanged and name == info.subject:
        adapter = info.arms[name].adapter
        if adapter and adapter.weights == "trained":
            return "Its output equals the base's, as an untrained adapter's does."
        return "It is untrained, so its output equals the base's. Its timing still holds."
    return None
