"""Judges the answers of an arm against limits and against a reference, for `diff` and `compare`.

Nothing passes that was not judged. A measure that is due and missing, or that rests on too few
rows, gives "could not tell".
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

from adapterbench.answers.scores import (
    NAMES,
    Measure,
    by_row,
    change_in,
    main_measure,
    rows_in_common,
    why_marked_differently,
)
from adapterbench.errors import InputError
from adapterbench.schema.generation import GenerationInfo
from adapterbench.stats.answers import NEGLIGIBLE
from adapterbench.stats.ruling import YES, Ruling

# On fewer rows, even a fall from all right to all wrong would lie within chance.
_FEWEST_ROWS = 3
# Where more than this share of the rows could not be scored, they may be the ones that it fails.
_MOST_ROWS_LOST = 0.2
# A scorer that fails on more than this share of the rows is broken, and not met by odd ones.
_MOST_SCORER_FAILURES = 0.1


@dataclass(frozen=True)
class Limits:
    min_exact_match: float | None = None
    min_score: float | None = None
    max_forgetting: float | None = None

    def __post_init__(self) -> None:
        for flag, least in (("exact-match", self.min_exact_match), ("score", self.min_score)):
            if least is not None and not 0 <= least <= 1:
                raise InputError(f"--min-{flag} {least:g}: give a share from 0 to 1, such as 0.9.")
        most = self.max_forgetting
        if most is not None and not 0 <= most < math.inf:
            raise InputError(f"--max-forgetting {most:g}: give nats a token, such as 0.1.")

    @property
    def figures(self) -> list[str]:
        """The keys of the figures that a limit is set for."""
        limits = {
            "exact_match": self.min_exact_match,
            "score": self.min_score,
            "forgetting": self.max_forgetting,
        }
        return [key for key, limit in limits.items() if limit is not None]

    def judge(self, info: GenerationInfo, arm: str, figures: Collection[str]) -> Ruling:
        """Holds an arm to the limits that are set for `figures`."""
        rulings = []
        least_of: dict[Measure, float | None] = {
            "exact_match": self.min_exact_match,
            "score": self.min_score,
        }
        for measure, least in least_of.items():
            if least is not None and measure in figures:
                rulings.append(_at_least(measure, least, info, arm))
        if self.max_forgetting is not None and "forgetting" in figures:
            rulings.append(_forgets_at_most(self.max_forgetting, info.quality_of(arm).forgetting))
        return Ruling.all_of(rulings)


def _at_least(measure: Measure, least: float, info: GenerationInfo, arm: str) -> Ruling:
    name = NAMES[measure]
    value = info.quality_of(arm)[measure]
    if value is None:
        return Ruling.could_not_tell(f"it has no {name} to hold to the limit")
    if value < least:
        return Ruling.no(f"its {name} of {value:.1%} is below the least allowed, {least:.1%}")
    return _has_enough_rows(measure, info, arm)


def _forgets_at_most(most: float, forgetting: float | None) -> Ruling:
    if forgetting is None:
        return Ruling.could_not_tell("it has no forgetting to hold to the limit")
    if forgetting > most:
        return Ruling.no(f"its forgetting of {forgetting:.3f} is above the most allowed, {most:g}")
    return YES


def answers_are_no_worse(
    info: GenerationInfo, arm: str, other: GenerationInfo, reference: str, is_rerun: bool = False
) -> Ruling:
    """Judges `arm` in `info` against `reference` in `other`, by every measure that the latter has.

    Beside marks, a loss that cannot be compared leaves no doubt. In a rerun of the same weights, a
    higher loss is no failure, since rounding moves the loss of every row alike.
    """
    main = main_measure(other, reference)
    if main is None:
        if other.rows_to_score:
            return Ruling.could_not_tell("the answers of the reference could not be scored")
        if other.answered_share == 0:
            return Ruling.could_not_tell("the data's column of answers is empty")
        return YES
    rulings = []
    for measure in NAMES:
        if not by_row(measure, other, reference):
            continue
        ruling = _no_worse_by(measure, info, arm, other, reference)
        if measure == "answer_loss" and main != "answer_loss":
            ruling = replace(ruling, doubts=())
        if measure == "answer_loss" and is_rerun:
            ruling = replace(ruling, failures=())
        rulings.append(ruling)
    return Ruling.all_of(rulings)


def _no_worse_by(
    measure: Measure, info: GenerationInfo, arm: str, other: GenerationInfo, reference: str
) -> Ruling:
    name = NAMES[measure]
    if not by_row(measure, info, arm):
        return Ruling.could_not_tell(f"it has no {name}, where the reference has one")
    if measure != "answer_loss" and (how := why_marked_differently(measure, info, other)):
        return Ruling.could_not_tell(f"the {name} cannot be compared, since {how}")
    change = change_in(measure, info, arm, reference, other)
    if change and measure == "answer_loss" and change.is_above(NEGLIGIBLE):
        return Ruling.no(f"its answer loss rose by {change.value:.3g}")
    if change and measure != "answer_loss" and change.is_below(-NEGLIGIBLE):
        return Ruling.no(f"its {name} fell by {-100 * change.value:.1f} points")
    rows = len(rows_in_common(measure, info, arm, other, reference))
    found = _has_enough_rows(measure, info, arm) & _has_enough_rows(measure, other, reference)
    theirs = len(by_row(measure, other, reference))
    if found.is_yes and (rows < _FEWEST_ROWS or rows <= theirs / 2):
        return Ruling.could_not_tell(
            f"only {rows} of the {theirs} rows of the reference's {name} are in both results"
        )
    if measure == "score" and other.matches:
        # A failure scores 0, which could hide a fall only if it is the reference's.
        failures = other.matches.scorer_failures.get(reference, 0)
        if failures > _MOST_SCORER_FAILURES * rows:
            found &= Ruling.could_not_tell(
                f"the scorer failed on {failures} of the reference's rows"
            )
    return found


def _has_enough_rows(measure: Measure, info: GenerationInfo, arm: str) -> Ruling:
    """Checks that a measure rests on a few rows at least, and on nearly all that were due."""
    too_few = f"the {NAMES[measure]} rests on too few rows"
    if info.answered_share is not None and info.answered_share <= 0.5:
        return Ruling.could_not_tell(
            f"{too_few}: only {info.answered_share:.0%} of the data's have an answer"
        )
    rows = len(by_row(measure, info, arm))
    due = info.rows_to_score or rows
    if rows >= _FEWEST_ROWS and due - rows <= max(_MOST_ROWS_LOST * due, 1):
        return YES
    return Ruling.could_not_tell(f"{too_few}: {rows}" + (f" of {due}" if due > rows else ""))
