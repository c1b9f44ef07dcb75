"""Judges whether a form keeps the adapter's quality. To fail by one measure is to lose it."""

from dataclasses import replace

from adapterbench.answers.scores import NAMES, change_in, main_measure
from adapterbench.experiment.arms import ADAPTER
from adapterbench.schema.commands import ShippedForm, Shipping
from adapterbench.schema.generation import GenerationInfo
from adapterbench.stats.answers import NEGLIGIBLE
from adapterbench.stats.change import Change
from adapterbench.stats.ruling import YES, Ruling
from adapterbench.stats.samples import BASE

# A form may lose this much of its exact match or its score.
_MARGIN = 0.05
# A form may undo this share of what the adapter did to the loss or to the predictions.
_SHARE_OF_THE_GAIN = 0.1
# A server rounds otherwise than PEFT, and so shifts even the very same weights by up to this.
_SHIFT_OF_A_SERVER = 0.01


def at_first_look(found: Shipping) -> GenerationInfo:
    """Returns the marks of the first look, in the shape that the functions on scores take."""
    return GenerationInfo(matches=found.first_look)


def is_clearly_lost(arm: str, at_first: GenerationInfo) -> bool:
    """Says whether the few rows of the first look already show a fall beyond the margin."""
    measure = main_measure(at_first, ADAPTER)
    change = change_in(measure, at_first, arm, ADAPTER) if measure else None
    return change is not None and change.is_below(-_MARGIN)


def keeps_quality(form: ShippedForm, info: GenerationInfo, at_first: GenerationInfo) -> Ruling:
    difference = info.quality_of(form.arm).against_adapter
    if info.quality_of(ADAPTER).is_not_finite:
        return Ruling.no("the adapter's outputs are not finite")
    if difference is not None and not difference.is_finite:
        return Ruling.no("its outputs are not finite")
    if not form.scored_in_full:
        if is_clearly_lost(form.arm, at_first):
            return Ruling.no("its answers were clearly worse at the first look")
        return Ruling.could_not_tell("it was not scored in full, since another form comes first")
    if info.rows_to_score and not main_measure(info, form.arm):
        return Ruling.could_not_tell("its answers were not scored")
    if form.arm == ADAPTER:
        return YES
    ruling = _by_marks(form, info) & _by_what_training_gained(form, info, at_first)
    # An output that is the adapter's needs no rows to show it.
    if (difference and difference.unchanged) or _is_as_near_as_a_server_comes(form):
        return replace(ruling, doubts=())
    return ruling


def _is_as_near_as_a_server_comes(form: ShippedForm) -> bool:
    """Says whether a served form predicts as the adapter does, and is right on as many rows."""
    if not form.engine or form.shift is None:
        return False
    fall = -min(form.exact_match_change or 0, form.score_change or 0)
    return form.shift <= _SHIFT_OF_A_SERVER and fall <= 0


def _by_marks(form: ShippedForm, info: GenerationInfo) -> Ruling:
    measure = main_measure(info, ADAPTER)
    if measure not in ("score", "exact_match"):
        return YES
    change = change_in(measure, info, form.arm, ADAPTER)
    if change is None:
        return Ruling.could_not_tell(f"it has no {NAMES[measure]}")
    # Free text differs a little after any rounding, so only a marked fall in score is a loss.
    is_marked = measure == "exact_match" or change.value < -_MARGIN
    if change.is_below(0) and is_marked:
        return Ruling.no(f"its {NAMES[measure]} fell by {-100 * change.value:.1f} points")
    if change.is_above(-_MARGIN):
        return YES
    return Ruling.could_not_tell(f"there are too few rows to rule out a fall in {NAMES[measure]}")


def _by_what_training_gained(
    form: ShippedForm, info: GenerationInfo, at_first: GenerationInfo
) -> Ruling:
    """Judges by the loss, or else by the shift.

    Marks that were low to begin with cannot show that the training is gone.
    """
    gain = gain_in_loss(info)
    rise = change_in("answer_loss", info, form.arm, ADAPTER)
    if gain and rise:
        margin = _SHARE_OF_THE_GAIN * gain.value
        if rise.is_above(margin):
            return Ruling.no("it gives back over a tenth of what the adapter gained in loss")
        if rise.is_below(margin):
            return YES
        return Ruling.could_not_tell("there are too few rows to rule out a rise in loss")
    if gained_far_more_than_the_margin(info) or gained_far_more_than_the_margin(at_first):
        return YES
    return _by_shift(form, info)


def gain_in_loss(info: GenerationInfo) -> Change | None:
    """Returns how far the training lowered the answer loss, if it clearly did."""
    gain = change_in("answer_loss", info, BASE, ADAPTER)
    return gain if gain and gain.is_above(NEGLIGIBLE) else None


def gained_far_more_than_the_margin(info: GenerationInfo) -> bool:
    """Says whether the adapter's marks are so far above the base's that marks can judge a form."""
    measure = main_measure(info, ADAPTER)
    marks = change_in(measure, info, ADAPTER, BASE) if measure in ("score", "exact_match") else None
    return marks is not None and marks.is_above(2 * _MARGIN)


def _by_shift(form: ShippedForm, info: GenerationInfo) -> Ruling:
    if form.shift is None:
        return Ruling.could_not_tell("there is nothing to judge it by")
    if form.shift <= _SHARE_OF_THE_GAIN:
        return YES
    # Beside a weak adapter, rounding alone is a large shift.
    difference = info.quality_of(form.arm).against_adapter
    if difference is not None and difference.unchanged is not False:
        return Ruling.could_not_tell("its shift may be only rounding")
    return Ruling.no("it undoes over a tenth of what the adapter did to the predictions")
