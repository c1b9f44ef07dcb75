"""What each arm scored on the answers and on general text, and how two arms differ."""

from collections.abc import Sequence
from itertools import compress
from statistics import fmean
from typing import Literal

from adapterbench.errors import show
from adapterbench.schema.events import GeneralLoss, Measurements, Scored
from adapterbench.schema.generation import Answers, ArmResult, GenerationInfo, Matches, Quality
from adapterbench.schema.sections import Scores
from adapterbench.stats.answers import NEGLIGIBLE, loss_change, mean_loss, score_change
from adapterbench.stats.change import Change
from adapterbench.stats.estimate import significant
from adapterbench.stats.samples import BASE

Measure = Literal["exact_match", "score", "answer_loss"]
NAMES: dict[Measure, str] = {
    "exact_match": "exact match",
    "score": "score",
    "answer_loss": "answer loss",
}

# An arm that words more rows than this share in its own way has no loss. The rows that would be
# left are mostly those that it gets wrong, so their loss would be too high.
_MOST_REWORDED = 0.1


def add_quality(info: GenerationInfo, measured: Measurements) -> None:
    """Fills in each arm's quality figures.

    Arms that ran in several groups were scored separately, so their events are merged.
    """
    info.answers = _merged_losses(measured)
    info.matches = measured.last(Matches)
    compared = {a: q for event in measured.of_kind(Scored) for a, q in event.by_arm.items()}
    general = {a: x for event in measured.of_kind(GeneralLoss) for a, x in event.by_arm.items()}
    losses = info.answers.losses if info.answers else {}
    marked = [*info.matches.correct, *info.matches.scores] if info.matches else []
    quality = {}
    for arm in dict.fromkeys([*compared, *losses, *marked, *general]):
        quality[arm] = compared.get(arm, Quality()).model_copy(update=dict(scores(info, arm)))
        if arm in general and BASE in general:
            quality[arm].forgetting = round(general[arm] - general[BASE], 6)
    info.quality = quality or None


def scores(info: GenerationInfo, arm: str, reference: str = BASE) -> Scores:
    found = Scores(forgetting=info.quality_of(arm).forgetting)
    if losses := by_row("answer_loss", info, arm):
        tokens = _tokens_by_row(info)
        found.answer_loss = round(mean_loss(list(losses.values()), [tokens[r] for r in losses]), 6)
    if correct := by_row("exact_match", info, arm):
        found.exact_match = round(fmean(correct.values()), 6)
    if scored := by_row("score", info, arm):
        found.score = round(fmean(scored.values()), 6)
    if change := change_in("answer_loss", info, arm, reference):
        found.loss_change, found.loss_change_ci = change.rounded(6)
    if change := change_in("exact_match", info, arm, reference):
        found.exact_match_change, found.exact_match_change_ci = change.rounded(6)
    if change := change_in("score", info, arm, reference):
        found.score_change, found.score_change_ci = change.rounded(6)
    if info.matches:
        found.valid_json = info.matches.valid_json.get(arm)
        found.answer_tokens = info.matches.tokens.get(arm)
        found.request_time = _request_time(info.arms.get(arm, ArmResult()), found.answer_tokens)
    return found


def by_row(measure: Measure, info: GenerationInfo, arm: str) -> dict[str, float]:
    """Returns an arm's values of a measure by the hash of each row. It is empty if it has none."""
    if measure == "answer_loss":
        return _losses_by_row(info, arm)
    if info.matches is None:
        return {}
    by_arm = info.matches.correct if measure == "exact_match" else info.matches.scores
    values: Sequence[float] = by_arm.get(arm, [])
    rows = info.matches.rows or map(str, range(len(values)))
    return dict(zip(rows, values, strict=False))


def rows_in_common(
    measure: Measure, info: GenerationInfo, arm: str, other: GenerationInfo, reference: str
) -> list[str]:
    """Returns the rows on which `arm` in `info` can be set against `reference` in `other`."""
    if measure != "answer_loss" and why_marked_differently(measure, info, other):
        return []
    theirs = by_row(measure, other, reference)
    rows = [row for row in by_row(measure, info, arm) if row in theirs]
    if measure == "answer_loss":
        # Another tokenizer gives an answer other tokens, and so another loss.
        our_tokens, their_tokens = _tokens_by_row(info), _tokens_by_row(other)
        return [row for row in rows if our_tokens[row] == their_tokens[row]]
    return rows


def change_in(
    measure: Measure,
    info: GenerationInfo,
    arm: str,
    reference: str,
    other: GenerationInfo | None = None,
) -> Change | None:
    """Returns the change from `reference` to `arm` on their rows in common, or None with none.

    The reference is in `other`, if that is given, and otherwise in `info` too.
    """
    other = other or info
    rows = rows_in_common(measure, info, arm, other, reference)
    if not rows:
        return None
    of_arm, of_reference = by_row(measure, info, arm), by_row(measure, other, reference)
    ours = [of_arm[row] for row in rows]
    theirs = [of_reference[row] for row in rows]
    if measure == "answer_loss":
        tokens = _tokens_by_row(info)
        return loss_change(ours, theirs, [tokens[row] for row in rows])
    return score_change(ours, theirs)


def why_marked_differently(
    measure: Measure, info: GenerationInfo, other: GenerationInfo
) -> str | None:
    """Returns how two results' marks were made in different ways, or None if they are alike."""
    ours, theirs = info.matches, other.matches
    if not (ours and theirs):
        return None
    if (ours.rule is None) != (theirs.rule is None):
        return "one side was marked by an older adapterbench. Run that side again"
    keys = ["rule", "answer_pattern", "answer_max_tokens"]
    if measure == "score" and (ours.scorer or theirs.scorer):
        if ours.scorer_version != theirs.scorer_version:
            return "the two sides have different scorers. Run both with the same one"
        keys = ["answer_max_tokens"]
    for key in keys:
        if ours[key] != theirs[key]:
            return f"their {key} differs: {show(theirs[key])} against {show(ours[key])}"
    return None


def main_measure(info: GenerationInfo, arm: str) -> Measure | None:
    """Returns the measure that an arm's answers are best judged by, or None if it has none."""
    order: tuple[Measure, ...] = ("score", "exact_match", "answer_loss")
    return next((measure for measure in order if by_row(measure, info, arm)), None)


def clearly_better(
    info: GenerationInfo, arm: str, reference: str, measure: Measure | None = None
) -> bool:
    """Returns whether `arm` clearly beats `reference`, by its main measure unless one is given."""
    measure = measure or main_measure(info, arm)
    change = change_in(measure, info, arm, reference) if measure else None
    if change is None:
        return False
    return change.is_below(-NEGLIGIBLE) if measure == "answer_loss" else change.is_above(0)


def beats_the_base(info: GenerationInfo, arm: str) -> bool:
    """Returns whether an arm's marks or its loss are clearly better than the base's."""
    return clearly_better(info, arm, BASE) or clearly_better(info, arm, BASE, "answer_loss")


def examples_in(info: GenerationInfo) -> int:
    """Returns the number of rows that were marked, or else of those that have a loss."""
    if info.matches:
        return len(info.matches.rows or next(iter(info.matches.correct.values()), ()))
    return len(info.answers.tokens) if info.answers else 0


def _losses_by_row(info: GenerationInfo, arm: str) -> dict[str, float]:
    """Returns an arm's losses, without the rows that it answers in words of its own."""
    if info.answers is None or arm not in info.answers.losses:
        return {}
    losses = dict(zip(_tokens_by_row(info), info.answers.losses[arm], strict=True))
    # Nothing is held against the base, whose loss only shows what the training gained.
    if info.matches is None or arm == BASE:
        return losses
    flags = info.matches.reworded.get(arm, [])
    if sum(flags) > _MOST_REWORDED * len(flags):
        return {}
    reworded = set(compress(info.matches.rows or (), flags))
    return {row: loss for row, loss in losses.items() if row not in reworded}


def _tokens_by_row(info: GenerationInfo) -> dict[str, int]:
    if info.answers is None:
        return {}
    tokens = info.answers.tokens
    rows = info.answers.rows or map(str, range(len(tokens)))
    return dict(zip(rows, tokens, strict=True))


def _request_time(arm: ArmResult, tokens: float | None) -> float | None:
    if not (tokens and arm.time_to_first_token and arm.time_per_output_token):
        return None
    return significant(arm.time_to_first_token + (tokens - 1) * arm.time_per_output_token)


def _merged_losses(measured: Measurements) -> Answers | None:
    """Returns the first event of losses, with the arms of all that are on the same rows."""
    events = measured.of_kind(Answers)
    if not events:
        return None
    alike = (event for event in events if event.rows == events[0].rows)
    losses = {arm: values for event in alike for arm, values in event.losses.items()}
    return events[0].model_copy(update={"losses": losses})
