"""Scores every arm on the data's answers, and on general text."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.resources import files
from itertools import accumulate

import torch

from adapterbench.errors import InputError, first_line
from adapterbench.schema.generation import Answers
from adapterbench.schema.messages import GeneralLoss, Note, Report
from adapterbench.stats.answers import mean_loss
from adapterbench.worker.arms import Arm
from adapterbench.worker.arms.methods import virtual_tokens
from adapterbench.worker.marking import WRONG_ANSWERS_KEPT, Question, marked, why_no_exact_match
from adapterbench.worker.passes.bench import Bench
from adapterbench.worker.passes.quality import summed_loss
from adapterbench.worker.passes.untimed import untimed
from adapterbench.worker.timing.countdown import Tick, countdown, ticking
from adapterbench.worker.workloads.interface import Answering
from adapterbench.worker.workloads.prompting import common_start

_TOKENS_OF_A_BATCH = 1024
_GENERAL_TOKENS = 2048


def measure_answers(bench: Bench, report: Report) -> None:
    workload, experiment = bench.workload, bench.experiment
    if experiment.settings.untrained or not isinstance(workload, Answering):
        why = "random weights" if experiment.settings.untrained else experiment.settings.task
        if experiment.examples:
            report(Note(f"The data set has answers, but there is no answer loss for {why}."))
        if experiment.general_text:
            report(Note(f"general_text is set, but there is no forgetting for {why}."))
        return
    virtual = max(virtual_tokens(arm.model) for arm in bench.arms)
    with _costing_no_times("The answers could not be scored", report):
        if questions := questions_of(workload, virtual, report):
            _score(bench, workload, questions, report)
    is_trained = any(adapter.trained for adapter in experiment.adapters)
    if is_trained or experiment.examples or experiment.general_text:
        with _costing_no_times("Forgetting could not be measured", report):
            _score_general_text(bench, workload, report)


@contextmanager
def _costing_no_times(problem: str, report: Report) -> Iterator[None]:
    try:
        with untimed():
            yield
    except (RuntimeError, InputError) as error:
        report(Note(f"{problem}: {first_line(error)} The times stand."))


def questions_of(workload: Answering, virtual: int, report: Report) -> list[Question]:
    """Those that leave room for this many virtual tokens."""
    given = list(map(workload.question, workload.experiment.examples))
    usable = [q for q in given if q.prompt and q.answer and workload.has_room(q, virtual)]
    if lacking := len(given) - len(usable):
        why = "they do not fit the model's context, or their answer has no token of its own"
        report(Note(f"The answer loss leaves out {lacking} of {len(given)} examples: {why}."))
    return usable


def _score(bench: Bench, workload: Answering, questions: list[Question], report: Report) -> None:
    if reason := why_no_exact_match(questions):
        report(Note(reason))
    losses, outputs = {}, {}
    for arm, left in zip(bench.arms, countdown(len(bench.arms)), strict=True):
        tick = ticking("answer_loss", left, report)
        summed, starts = _read(workload, arm, questions, tick)
        if not math.isfinite(sum(summed)):
            problem = f"The answer loss of {arm.name} is not finite."
            report(Note(f"{problem} Check its weights and the dtype."))
            continue
        losses[arm.name] = summed
        if reason:
            continue
        if _rounds_by_batch(arm):
            outputs[arm.name] = _one_by_one(workload, arm, questions, tick)
        else:
            outputs[arm.name] = _completed(workload, arm, questions, starts, tick)
    report(Answers(tokens=[len(question.answer) for question in questions], losses=losses))
    if outputs:
        report(marked(questions, outputs))


def _rounds_by_batch(arm: Arm) -> bool:
    """An 8-bit layer picks its outliers over all rows and places, so they affect each other."""
    return any(getattr(getattr(m, "state", None), "threshold", 0) for m in arm.model.modules())


def _one_by_one(
    workload: Answering, arm: Arm, questions: Sequence[Question], tick: Tick
) -> list[str]:
    outputs = []
    for question in questions:
        tick()
        outputs += workload.generate_answers(arm.model, [question])
    return outputs


def _read(
    workload: Answering, arm: Arm, questions: Sequence[Question], tick: Tick
) -> tuple[list[float], list[str]]:
    """Each answer's loss, and how the arm's own greedy answer starts.

    Up to the first token at which the two differ, reading the right answer is generating it.
    """
    losses, starts = [0.0] * len(questions), [""] * len(questions)
    for batch in _batches([len(q.prompt) + len(q.answer) for q in questions], may_pad=True):
        tick()
        found = workload.answer_logits(arm.model, [questions[index] for index in batch])
        for index, logits in zip(batch, found, strict=True):
            question, likeliest = questions[index], logits.argmax(-1).tolist()
            answer = torch.tensor(question.answer)
            losses[index] = round(summed_loss(logits[: len(answer)], answer), 5)
            if question.asked == question.prompt:
                agreed = len(common_start(likeliest, question.answer))
                starts[index] = workload.spoken(likeliest[: agreed + 1])
    return losses, starts


def _completed(
    workload: Answering, arm: Arm, questions: list[Question], starts: list[str], tick: Tick
) -> list[str]:
    """Generates those that may yet be right, and the wrong ones that will be shown."""
    pairs, outputs = list(enumerate(zip(questions, starts, strict=True))), list(starts)
    undecided = {i for i, (question, start) in pairs if not question.is_settled_by(start)}
    wrong = [i for i, (q, start) in pairs if i not in undecided and not q.is_right(start)]
    shown = (i for i in wrong[:WRONG_ANSWERS_KEPT] if not questions[i].read(starts[i])[1])
    due = sorted(undecided.union(shown))
    # PEFT puts virtual tokens before the padding, which would change what is generated.
    for batch in _batches([len(questions[i].asked) for i in due], not virtual_tokens(arm.model)):
        tick()
        chosen = [due[place] for place in batch]
        texts = workload.generate_answers(arm.model, [questions[index] for index in chosen])
        for index, text in zip(chosen, texts, strict=True):
            outputs[index] = text
    return outputs


def _score_general_text(bench: Bench, workload: Answering, report: Report) -> None:
    own, limit = bench.experiment.general_text, bench.experiment.settings.quality_tokens
    shipped = files("adapterbench.experiment").joinpath("general_text.txt").read_text()
    if not (pieces := workload.general_questions(own or shipped)):
        if own:
            report(Note("general_text is set, but only a model that writes text has forgetting."))
        return
    limit = limit or _GENERAL_TOKENS
    totals = accumulate(len(piece.answer) for piece in pieces)
    chosen = pieces[: max(sum(total <= limit for total in totals), 1)]
    if own and len(chosen) < len(pieces):
        report(Note(f"Only {limit:,} tokens of general_text are read. Raise quality_tokens."))
    tokens, found = [len(piece.answer) for piece in chosen], {}
    for arm, left in zip(bench.arms, countdown(len(bench.arms)), strict=True):
        summed = _read(workload, arm, chosen, ticking("forgetting", left, report))[0]
        loss = mean_loss(summed, tokens)
        if math.isfinite(loss):
            found[arm.name] = loss
    report(GeneralLoss(found))


def _batches(lengths: Sequence[int], may_pad: bool) -> Iterator[list[int]]:
    """Of places, with like lengths together."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        is_full = (len(batch) + 1) * lengths[index] > _TOKENS_OF_A_BATCH
        if batch and (is_full or not (may_pad or lengths[index] == lengths[batch[0]])):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch
