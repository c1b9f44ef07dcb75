"""Scores every arm on the data's answers, and on general text."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.resources import files
from itertools import accumulate, product

import torch

from adapterbench.answers.marking import Marking
from adapterbench.answers.questions import (
    Generated,
    Output,
    Question,
    RowProgress,
    row_ids,
    usable_questions,
)
from adapterbench.data.prompts import Example
from adapterbench.engines.transformers.arms import Arm
from adapterbench.engines.transformers.arms.methods import virtual_tokens
from adapterbench.engines.transformers.passes.bench import Bench
from adapterbench.engines.transformers.passes.quality import summed_loss
from adapterbench.engines.transformers.passes.untimed import untimed
from adapterbench.engines.transformers.tasks.answering import batches_by_length
from adapterbench.engines.transformers.tasks.interface import Answering
from adapterbench.engines.transformers.tasks.prompting import common_start
from adapterbench.errors import InputError, first_line
from adapterbench.schema.events import GeneralLoss, Note, Report
from adapterbench.schema.generation import Answers
from adapterbench.stats.answers import mean_loss
from adapterbench.stats.samples import BASE

_TOKENS_OF_A_BATCH = 1024
# The arms take turns at this many rows, so that the pace so far says how long the rest will take.
_ROWS_OF_A_TURN = 100
# This much of the general text is read, unless quality_tokens is set.
_GENERAL_TOKENS = 2048


def measure_answers(bench: Bench, report: Report) -> None:
    workload = bench.workload
    experiment = bench.experiment
    if experiment.settings.untrained or not isinstance(workload, Answering):
        why = "random weights" if experiment.settings.untrained else experiment.settings.task
        if experiment.examples:
            report(Note(f"The data set has answers, but they cannot be scored for {why}."))
        if experiment.general_text:
            report(Note(f"general_text is set, but there is no forgetting for {why}."))
        return
    virtual = max(virtual_tokens(arm.model) for arm in bench.arms)
    with _warn_on_failure("The answers could not be scored", report):
        if questions := questions_of(workload, virtual, report):
            score_on(bench, workload, questions, report)
    is_trained = any(adapter.trained for adapter in experiment.adapters)
    if is_trained or experiment.examples or experiment.general_text:
        with _warn_on_failure("Forgetting could not be measured", report):
            _score_general_text(bench, workload, report)


@contextmanager
def _warn_on_failure(problem: str, report: Report) -> Iterator[None]:
    """Runs the body untimed, and reports its failure as a note, so that the times are kept."""
    try:
        with untimed():
            yield
    except (RuntimeError, InputError) as error:
        report(Note(f"{problem}: {first_line(error)} The times stand."))


def questions_of(workload: Answering, virtual: int, report: Report) -> list[Question]:
    """Returns the data's questions that can be scored with room for `virtual` virtual tokens."""

    def ask(row: int, example: Example) -> Question:
        question = workload.question(row, example)
        if not workload.has_room(question, virtual):
            raise InputError("it does not fit the model's context.")
        if not question.prompt or (question.expected and not question.answer):
            raise InputError("its prompt or its answer has no token of its own.")
        return question

    return usable_questions(workload.experiment.examples, ask, report)


def score_on(bench: Bench, workload: Answering, questions: list[Question], report: Report) -> None:
    """Reports each arm's answer loss and its outputs. An arm that fails costs only its own."""
    experiment = bench.experiment
    marking = Marking.of(experiment, questions)
    losses: dict[str, dict[int, float]] = {arm.name: {} for arm in bench.arms}
    outputs: dict[str, dict[int, Output]] = {arm.name: {} for arm in bench.arms}
    if experiment.scoring.answers_only or not bench.base_answers:
        # An untrained base writes far more than any checkpoint, and is not among the choices.
        outputs.pop(BASE, None)
    progress = RowProgress("answering", len(questions), report, models=outputs)
    turns = math.ceil(len(questions) / _ROWS_OF_A_TURN)
    for turn, arm in product(range(turns), bench.arms):
        if arm.name not in losses:
            continue
        chosen = questions[turn::turns]
        if arm.name in outputs:
            progress.turn_to(arm.name)
        try:
            summed, starts = _read(workload, arm, chosen, progress)
            if not math.isfinite(sum(summed.values())):
                raise InputError("its answer loss is not finite. Check its weights and the dtype.")
            losses[arm.name] |= summed
            if arm.name in outputs:
                made = workload.generate_answers(arm, chosen, marking, starts, progress)
                outputs[arm.name] |= {q.row: each for q, each in zip(chosen, made, strict=True)}
        except (RuntimeError, InputError) as error:
            report(Note(f"The answers of {arm.name} could not be scored: {first_line(error)}"))
            del losses[arm.name]
            outputs.pop(arm.name, None)

    if answered := [question for question in questions if question.answer]:
        ids = row_ids(experiment.examples)
        report(
            Answers(
                rows=[ids[question.row] for question in answered],
                tokens=[len(question.answer) for question in answered],
                losses={name: [by_row[q.row] for q in answered] for name, by_row in losses.items()},
            )
        )
    for name, made_by_row in outputs.items():
        report(Generated(name, questions, [made_by_row[question.row] for question in questions]))


def _read(
    workload: Answering, arm: Arm, questions: Sequence[Question], progress: RowProgress
) -> tuple[dict[int, float], dict[int, list[int]]]:
    """Returns by row each answer's summed loss, and the tokens that the arm's own starts with.

    Both come from one forward pass over the right answer. Up to the first token at which the two
    answers differ, that pass predicts what generating would. So a right answer needs no generating.
    """
    answered = [question for question in questions if question.answer]
    losses = {}
    starts = {}
    lengths = [len(question.prompt) + len(question.answer) for question in answered]
    for places in batches_by_length(lengths, _TOKENS_OF_A_BATCH):
        progress.advance(0)
        batch = [answered[place] for place in places]
        for question, logits in zip(batch, workload.answer_logits(arm.model, batch), strict=True):
            answer = torch.tensor(question.answer)
            losses[question.row] = round(summed_loss(logits[: len(answer)], answer), 5)
            if question.asked == question.prompt:
                likeliest = logits.argmax(-1).tolist()
                agreed = len(common_start(likeliest, question.answer))
                starts[question.row] = likeliest[: agreed + 1]
    return losses, starts


def _score_general_text(bench: Bench, workload: Answering, report: Report) -> None:
    """Reports each arm's loss on general text, which shows how much it has forgotten."""
    own = bench.experiment.general_text
    shipped = files("adapterbench.data").joinpath("general_text.txt").read_text()
    pieces = workload.general_questions(own or shipped)
    if not pieces:
        if own:
            report(Note("general_text is set, but only a model that writes text has forgetting."))
        return
    limit = bench.experiment.settings.quality_tokens or _GENERAL_TOKENS
    totals = accumulate(len(piece.answer) for piece in pieces)
    fitting = sum(total <= limit for total in totals)
    chosen = pieces[: max(fitting, 1)]
    if own and len(chosen) < len(pieces):
        report(Note(f"Only {limit:,} tokens of general_text are read. Raise quality_tokens."))
    tokens = [len(piece.answer) for piece in chosen]
    found = {}
    progress = RowProgress("forgetting", len(bench.arms), report)
    for arm in bench.arms:
        summed, _ = _read(workload, arm, chosen, progress)
        progress.advance()
        loss = mean_loss(list(summed.values()), tokens)
        if math.isfinite(loss):
            found[arm.name] = loss
    report(GeneralLoss(found))
