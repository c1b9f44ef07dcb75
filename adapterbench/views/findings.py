"""What a run found, in plain sentences, for the screen and the page."""

import shlex
from collections.abc import Iterator

from adapterbench.analysis.answers import examples_in
from adapterbench.comparison.comparability import settings_of
from adapterbench.comparison.figures import leading_arm
from adapterbench.comparison.memory import memory_over_base
from adapterbench.experiment.engines import ENGINES, engine_named
from adapterbench.schema.generation import ArmResult, GenerationInfo
from adapterbench.schema.result import Result
from adapterbench.schema.sections import Scores
from adapterbench.stats.samples import BASE
from adapterbench.views import grids
from adapterbench.views.answers import match_change_text
from adapterbench.views.text import (
    counted,
    interval,
    loss_change_text,
    number,
    overhead_text,
    percent,
    rough,
    share,
)

_SUBJECTS = {
    "adapter": "The adapter",
    "merged": "Merged, it",
    "control": "The control",
    "unquantized": "The unquantized model",
}


def about_arm(name: str, result: Result) -> Iterator[str]:
    """The answer comes first."""
    info = result.generation_info
    if (arm := info.arms[name]).skipped:
        yield f"No {name} arm: {arm.skipped.rstrip('.')}."
    if arm.overhead_pct is None:
        return
    quality = (info.quality or {}).get(name)
    is_damaged = quality and quality.against_adapter and quality.against_adapter.unchanged is False
    if is_damaged:
        yield f"{grids.spoken(name)}, its output changes. {_output(name, info)}"
    yield _time(name, arm, info)
    if arm.verdict in ("slower", "faster") and _does_the_bases_work(arm, info):
        yield "It runs the same operators as the base, so that is probably chance."
    if name == leading_arm(result)[0]:
        if len(phases := arm.phases) > 1:
            parts = ", ".join(f"{key} {overhead_text(phase)}" for key, phase in phases.items())
            yield f"{grids.spoken(parts)}."
        yield from _memory(name, result)
    if not is_damaged and (output := _output(name, info)):
        yield output
    if quality and not (quality.against_adapter and quality.against_adapter.unchanged):
        yield from _scores(quality, examples_in(info))


def _scores(scores: Scores, examples: int) -> Iterator[str]:
    if scores.exact_match is not None:
        valid = "" if scores.valid_json is None else f" {share(scores.valid_json)} are valid JSON."
        yield (
            f"It gets {round(scores.exact_match * examples)} of {counted(examples, 'answer')} "
            f"exactly right, {match_change_text(scores)} points from the base.{valid}"
        )
    if scores.answer_loss is not None:
        yield (
            f"Its loss on {counted(examples, 'answer')} is {scores.answer_loss:.3f}, a change of "
            f"{loss_change_text(scores)} from the base's."
        )
    if scores.forgetting is not None:
        yield f"Forgetting: its loss on general text is {scores.forgetting:+z.3f} from the base's."


def next_step(result: Result) -> str | None:
    info, folder = result.generation_info, result.run_info.folder
    arm = info.arms.get(info.subject or "", ArmResult())
    if arm.verdict == "unsure":
        return "Next: for a tighter interval, raise time_budget_s."
    if arm.verdict != "slower":
        return None
    merged = ((n, a) for n, a in info.arms.items() if a.variant_of and _costs_nothing(a, info))
    for name, _ in merged:
        drift = (quality := (info.quality or {}).get(name)) and quality.against_adapter
        if not (drift and drift.unchanged is False):
            return "Next: to lose the overhead, deploy it merged: model.merge_and_unload()."
    engine = settings_of(result)["engine"]
    if folder and engine in ENGINES and not engine_named(engine).served:
        return (
            f"Next: to see why it is slower, run explain {shlex.quote(folder.removeprefix('./'))}"
        )
    return None


def _does_the_bases_work(arm: ArmResult, info: GenerationInfo) -> bool:
    return bool(arm.variant_of and arm.counts and arm.counts == info.arms[BASE].counts)


def _costs_nothing(arm: ArmResult, info: GenerationInfo) -> bool:
    return arm.verdict in ("same", "faster") or _does_the_bases_work(arm, info)


def _time(name: str, arm: ArmResult, info: GenerationInfo) -> str:
    subject, value = _SUBJECTS.get(name, name), arm.overhead_pct or 0.0
    if arm.overhead_ci_pct is None:
        return f"{subject} differs from the base by {percent(value)}. Too few steps to say more."
    if arm.verdict == "unsure" and not _does_the_bases_work(arm, info):
        low, high = arm.overhead_ci_pct
        extent = f"between {-low:.1f}% faster and {high:.1f}% slower than the base"
        return f"{subject} is {extent}: too noisy to tell."
    claim = {
        "slower": f"takes {value:.1f}% longer than the base",
        "faster": f"takes {-value:.1f}% less time than the base",
        "unsure": f"does the same work as the base: {percent(value)}",
    }.get(arm.verdict or "", f"is as fast as the base: {percent(value)}")
    return f"{subject} {claim} (95% interval {interval(arm.overhead_ci_pct)})."


def _memory(name: str, result: Result) -> Iterator[str]:
    arm, size = result.generation_info.arms[name], result.meta_info.model_size.adapter_size_mb
    trained = "trained " * bool(arm.adapter and arm.adapter.weights == "trained")
    sentences = [f"Its {trained}weights take {number(size, 2)} MiB."] * bool(size and arm.adapter)
    if found := memory_over_base(result, name):
        extra = f"{abs(found.extra):,.0f} {'more' if found.extra > 0 else 'less'} than the base's"
        against = extra if found.is_clear else "about the base's"
        sentences.append(f"Peak {found.kind} is {number(found.peak)} MiB, {against}.")
    if sentences:
        yield " ".join(sentences)


def _output(name: str, info: GenerationInfo) -> str | None:
    if (quality := (info.quality or {}).get(name)) is None:
        return None
    difference, other = (
        (quality.against_adapter, "unmerged") if quality.against_adapter else (quality, "base")
    )
    if difference.unchanged is False and difference.top1_agreement is None:
        distance = rough(100 * (difference.relative_difference or 0))
        return f"Its {quality.compared} differ from the {other} model's by {distance}%."
    if difference.unchanged is False:
        agreement, what = share(difference.top1_agreement), quality.compared.removesuffix("s")
        adapter = info.arms[name].adapter
        untrained = " It is untrained, so that says nothing of the method."
        fresh = bool(adapter and adapter.weights == "fresh")
        text = f"It predicts the same {what} as the {other} model {agreement} of the time."
        return text + untrained * fresh
    if difference.unchanged is None and difference.is_finite:
        return (
            f"Its output is close to the {other} model's. To tell whether the rest is only "
            "rounding, run it with --set dtype=float32."
        )
    if difference.unchanged and (difference.mean_logit_difference or 0) > 1e-4:
        return f"Its output equals the {other} model's, within the rounding of its dtype."
    if difference.unchanged and name == info.subject:
        adapter = info.arms[name].adapter
        if adapter and adapter.weights == "trained":
            return "Its output equals the base's."
        return "It is untrained, so its output equals the base's. Its timing still holds."
    return None
