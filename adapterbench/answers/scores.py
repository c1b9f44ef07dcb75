"""What each arm scored on the answers and on general text."""

from statistics import fmean
from typing import TypeVar

from adapterbench.schema.events import GeneralLoss, Measurements, Scored
from adapterbench.schema.generation import Answers, GenerationInfo, Matches, Quality
from adapterbench.schema.sections import Scores
from adapterbench.stats.answers import NEGLIGIBLE, loss_change, match_change, mean_loss
from adapterbench.stats.change import Change
from adapterbench.stats.samples import BASE

_ByArm = TypeVar("_ByArm", Answers, Matches)


def add_quality(info: GenerationInfo, measured: Measurements) -> None:
    """Fills in each arm's quality figures.

    Arms that ran in several groups or engines were scored separately, so their events are merged.
    """
    info.answers = _merged_events(Answers, measured)
    info.matches = _merged_events(Matches, measured)
    compared = {a: q for event in measured.of_kind(Scored) for a, q in event.by_arm.items()}
    general = {a: x for event in measured.of_kind(GeneralLoss) for a, x in event.by_arm.items()}
    losses = info.answers.losses if info.answers else {}
    quality = {}
    for arm in dict.fromkeys([*compared, *losses, *_correct(info), *general]):
        quality[arm] = compared.get(arm, Quality()).model_copy(update=dict(scores(info, arm)))
        if arm in general and BASE in general:
            quality[arm].forgetting = round(general[arm] - general[BASE], 6)
    info.quality = quality or None


def scores(info: GenerationInfo, arm: str, reference: str = BASE) -> Scores:
    """Returns an arm's scores, with their changes against `reference`."""
    found = Scores(forgetting=info.quality_of(arm).forgetting)
    if info.answers and arm in info.answers.losses:
        found.answer_loss = round(mean_loss(info.answers.losses[arm], info.answers.tokens), 6)
    if change := change_in_loss(info, arm, info, reference):
        found.loss_change, found.loss_change_ci = change.rounded(6)
    if info.matches and arm in info.matches.correct:
        found.exact_match = round(fmean(info.matches.correct[arm]), 6)
        found.valid_json = info.matches.valid_json.get(arm)
    if change := change_in_matches(info, arm, info, reference):
        found.exact_match_change, found.exact_match_change_ci = change.rounded(6)
    return found


def change_in_loss(
    info: GenerationInfo, arm: str, other: GenerationInfo, reference: str
) -> Change | None:
    """Returns the change in loss from `reference` in `other` to `arm` in `info`.

    Returns None if either was not scored, or their answers differ in their token counts.
    """
    ours, theirs = info.answers, other.answers
    if not (ours and theirs and arm in ours.losses and reference in theirs.losses):
        return None
    if ours.tokens != theirs.tokens:
        return None
    return loss_change(ours.losses[arm], theirs.losses[reference], ours.tokens)


def change_in_matches(
    info: GenerationInfo, arm: str, other: GenerationInfo, reference: str
) -> Change | None:
    """Returns the change in exact match from `reference` in `other` to `arm` in `info`.

    Returns None if either was not scored, or they were scored on different examples.
    """
    ours, theirs = info.matches, other.matches
    if not (ours and theirs and arm in ours.correct and reference in theirs.correct):
        return None
    if ours.examples != theirs.examples:
        return None
    return match_change(ours.correct[arm], theirs.correct[reference])


def clearly_better(info: GenerationInfo, arm: str, reference: str) -> bool:
    """Returns whether `arm` clearly beats `reference` by exact match, or without one by loss."""
    if matches := change_in_matches(info, arm, info, reference):
        return matches.is_above(0)
    return clearly_lower_loss(info, arm, reference)


def clearly_lower_loss(info: GenerationInfo, arm: str, reference: str) -> bool:
    loss = change_in_loss(info, arm, info, reference)
    return loss is not None and loss.is_below(-NEGLIGIBLE)


def examples_in(info: GenerationInfo) -> int:
    """Returns the number of examples that were scored."""
    if info.answers:
        return len(info.answers.tokens)
    return len(next(iter(_correct(info).values()), ()))


def _correct(info: GenerationInfo) -> dict[str, list[int]]:
    return info.matches.correct if info.matches else {}


def _merged_events(kind: type[_ByArm], measured: Measurements) -> _ByArm | None:
    """Returns the first event of a kind, with the arms of all such events merged into it."""
    if not (events := measured.of_kind(kind)):
        return None
    by_arm = {
        key: {arm: value for event in events for arm, value in event[key].items()}
        for key, first in events[0]
        if isinstance(first, dict)
    }
    return events[0].model_copy(update=by_arm)
