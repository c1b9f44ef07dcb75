"""Scores every arm on the data's answers, and on general text."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.resources import files
from itertools import accumulate

import torch

from adapterbench.answers.marking import WRONG_ANSWERS_KEPT, Question, marked, why_no_exact_match
from adapterbench.engines.transformers.arms import Arm
from adapterbench.engines.transformers.arms.methods import virtual_tokens
from adapterbench.engines.transformers.passes.bench import Bench
from adapterbench.engines.transformers.passes.quality import summed_loss
from adapterbench.engines.transformers.passes.untimed import untimed
from adapterbench.engines.transformers.tasks.interface import Answering
from adapterbench.engines.transformers.tasks.prompting import common_start
from adapterbench.errors import InputError, first_line
from adapterbench.schema.events import GeneralLoss, Note, Report
from adapterbench.schema.generation import Answers
from adapterbench.stats.answers import mean_loss
from adapterbench.worker.timing.countdown import Tick, countdown, ticking

_TOKENS_OF_A_BATCH = 1024
# This much of the general text is read, unless quality_tokens is set.
_GENERAL_TOKENS = 2048


def measure_answers(bench: Bench, report: Report) -> None:
    workload = bench.workload
    experiment = bench.experiment
    if experiment.settings.untrained or not isinstance(workload, Answering):
        why = "random weights" if experiment.settings.untrained else experiment.settings.task
        if experiment.examples:
            report(Note(f"The data set has answers, but there is no answer loss for {why}."))
        if experiment.general_text:
            report(Note(f"general_text is set, but there is no forgetting for {why}."))
        return
    virtual = max(virtual_tokens(arm.model) for arm in bench.arms)
    with _warn_on_failure("The answers could not be scored", report):
        if questions := questions_of(workload, virtual, report):
            _score(bench, workload, questions, report)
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
    given = list(map(workload.question, workload.experiment.examples))
    usable = [q for q in given if q.prompt and q.answer and workload.has_room(q, virtual)]
    if left_out := len(given) - len(usable):
        why = "they do not fit the model's context, or their answer has no token of its own"
        report(Note(f"The answer loss leaves out {left_out} of {len(given)} examples: {why}."))
    return usable


def _score(bench: Bench, workload: Answering, questions: list[Question], report: Report) -> None:
    """Reports each arm's answer loss, and its exact matches if the questions allow them."""
    if reason := why_no_exact_match(questions):
        report(Note(reason))
    losses = {}
    outputs = {}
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
            outputs[arm.name] = _generate_one_by_one(workload, arm, questions, tick)
        else:
            outputs[arm.name] = _complete_answers(workload, arm, questions, starts, tick)
    report(Answers(tokens=[len(question.answer) for question in questions], losses=losses))
    if outputs:
        report(marked(questions, outputs))


def _rounds_by_batch(arm: Arm) -> bool:
    """Says whether the arm's output for one row depends on the rest of its batch.

    An 8-bit layer picks its outliers over all rows and positions, so they affect each other.
    """
    states = (getattr(module, "state", None) for module in arm.model.modules())
    return any(getattr(state, "threshold", 0) for state in states)


def _generate_one_by_one(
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
    """Returns each answer's summed loss, and how the arm's own greedy answer starts.

    Both come from one forward pass over the right answer. Up to the first token at which the two
    answers differ, that pass predicts what generating would.
    """
    losses = [0.0] * len(questions)
    starts = [""] * len(questions)
    lengths = [len(question.prompt) + len(question.answer) for question in questions]
    for batch in _batches(lengths, may_pad=True):
        tick()
        found = workload.answer_logits(arm.model, [questions[index] for index in batch])
        for index, logits in zip(batch, found, strict=True):
            question = questions[index]
            likeliest = logits.argmax(-1).tolist()
            answer = torch.tensor(question.answer)
            losses[index] = round(summed_loss(logits[: len(answer)], answer), 5)
            if question.asked == question.prompt:
                agreed = len(common_start(likeliest, question.answer))
                starts[index] = workload.spoken(likeliest[: agreed + 1])
    return losses, starts


def _complete_answers(
    workload: Answering, arm: Arm, questions: list[Question], starts: list[str], tick: Tick
) -> list[str]:
    """Returns the arm's answer to each question, or only its start where that is enough.

    It generates the answers that may yet be right, and the wrong ones that will be shown.
    """
    undecided = []
    wrong = []
    for index, (question, start) in enumerate(zip(questions, starts, strict=True)):
        if not question.is_settled_by(start):
            undecided.append(index)
        elif not question.is_right(start):
            wrong.append(index)
    unfinished = []
    for index in wrong[:WRONG_ANSWERS_KEPT]:
        _, has_ended = questions[index].read(starts[index])
        if not has_ended:
            unfinished.append(index)
    due = sorted(undecided + unfinished)

    outputs = list(starts)
    lengths = [len(questions[index].asked) for index in due]
    # PEFT puts virtual tokens before the padding, which would change what is generated.
    for batch in _batches(lengths, may_pad=not virtual_tokens(arm.model)):
        tick()
        chosen = [due[place] for place in batch]
        texts = workload.generate_answers(arm.model, [questions[index] for index in chosen])
        for index, text in zip(chosen, texts, strict=True):
            outputs[index] = text
    return outputs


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
    for arm, left in zip(bench.arms, countdown(len(bench.arms)), strict=True):
        summed, _ = _read(workload, arm, chosen, ticking("forgetting", left, report))
        loss = mean_loss(summed, tokens)
        if math.isfinite(loss):
            found[arm.name] = loss
    report(GeneralLoss(found))


def _batches(lengths: Sequence[int], may_pad: bool) -> Iterator[list[int]]:
    """Yields batches of indices into `lengths`, with similar lengths together."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch:
            is_full = (len(batch) + 1) * lengths[index] > _TOKENS_OF_A_BATCH
            needs_padding = lengths[index] != lengths[batch[0]]
            if is_full or (needs_padding and not may_pad):
                yield batch
                batch = []
        batch.append(index)
    if batch:
        yield batch
