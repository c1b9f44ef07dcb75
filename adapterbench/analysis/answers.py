"""The figures of the answer loss."""

from adapterbench.schema.generation import Answers
from adapterbench.schema.sections import AnswerLoss
from adapterbench.stats.loss import NEGLIGIBLE, loss_change, mean_loss
from adapterbench.stats.samples import BASE


def answer_loss(answers: Answers | None, arm: str, reference: str = BASE) -> AnswerLoss:
    if answers is None or arm not in answers.losses:
        return AnswerLoss()
    losses = answers.losses[arm]
    found = AnswerLoss(answer_loss=round(mean_loss(losses, answers.tokens), 6))
    if reference in answers.losses:
        change, bounds = loss_change(losses, answers.losses[reference], answers.tokens)
        found.loss_change = round(change, 6)
        found.loss_change_ci = bounds and (round(bounds[0], 6), round(bounds[1], 6))
    return found


def clearly_lower(answers: Answers | None, arm: str, reference: str) -> bool:
    bounds = answer_loss(answers, arm, reference).loss_change_ci
    return bounds is not None and bounds[1] < -NEGLIGIBLE
