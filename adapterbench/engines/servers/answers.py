"""Asks a server for each arm's answers. A server gives no loss."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from adapterbench.answers.marking import Marking
from adapterbench.answers.picking import reply_in
from adapterbench.answers.questions import (
    Generated,
    Output,
    Question,
    RowProgress,
    left_out,
    usable_questions,
)
from adapterbench.data.prompts import Example
from adapterbench.engines.servers.interface import Adapter, Server
from adapterbench.engines.transformers.tasks.prompting import Prompter
from adapterbench.engines.transformers.tasks.questions import Questioner
from adapterbench.errors import InputError, Refused
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.events import Report
from adapterbench.worker.timing.loop import retry_while_busy

# The first try at plain text gets this many tokens more than the expected answer has.
_SPARE_TOKENS = 8


def questions_for(
    experiment: Experiment, prompter: Prompter, context: float, report: Report
) -> list[Question]:
    """Returns the questions that a server can be scored on, and reports why any are left out."""
    if not (experiment.examples and experiment.settings.quality):
        return []
    questioner = Questioner(prompter)

    def ask(row: int, example: Example) -> Question:
        question = questioner.continuing(row, example)
        if len(question.asked) + len(question.answer) >= context:
            raise InputError("it does not fit the model's context.")
        return question

    return usable_questions(experiment.examples, ask, report)


def ask_all(
    experiment: Experiment,
    server: Server,
    arms: Mapping[str, Adapter],
    questions: Sequence[Question],
    report: Report,
) -> list[Generated]:
    """Returns each arm's outputs. A row that the server refuses is left out for all arms."""
    marking = Marking.of(experiment, questions)
    limit = experiment.settings.answer_max_tokens
    # Sorting puts alike prompts together, so the server's cache can serve the start they share.
    alike_together = sorted(questions, key=lambda question: question.asked)
    progress = RowProgress("answering", len(questions), report, models=arms)
    outputs: dict[str, dict[int, Output]] = {name: {} for name in arms}
    refusals: dict[int, Refused] = {}
    pool = ThreadPoolExecutor(server.answers_at_once)
    try:
        asked = [
            (name, question, pool.submit(_answer, server, adapter, question, marking, limit))
            for name, adapter in arms.items()
            for question in alike_together
        ]
        for name, question, answer in asked:
            progress.turn_to(name)
            try:
                outputs[name][question.row] = answer.result()
            except Refused as refusal:
                refusals[question.row] = refusal
            progress.advance()
    finally:
        pool.shutdown(cancel_futures=True)
    if refusals:
        row = min(refusals)
        reason = f"the server will not take it. {refusals[row]}"
        report(left_out(len(refusals), len(questions), experiment.examples[row], reason))
    kept = [question for question in questions if question.row not in refusals]
    return [Generated(name, kept, [made[q.row] for q in kept]) for name, made in outputs.items()]


def _answer(
    server: Server, adapter: Adapter, question: Question, marking: Marking, chosen: int | None
) -> Output:
    """Returns a greedy answer. A server cannot be told where one is complete, so this asks again.

    Plain text gets a few tokens at first, and only a thought gets the longest limit.
    """

    def ask(limit: int) -> Output:
        room = int(min(limit, server.context - len(question.asked) - 1))
        attempt = partial(server.answer, adapter, question, max(room, 1))
        # This runs in a thread, from which nothing may be reported.
        return retry_while_busy(attempt, lambda event: None)

    limit = question.limit(chosen)
    if question.layout.is_plain_text and not marking.needs_whole_outputs:
        output = ask(min(len(question.answer) + _SPARE_TOKENS, limit))
        if not output.cut_off or marking.is_complete(question, output.text):
            return _as_it_ended(output, question, marking)
    output = ask(limit)
    longest = question.limit(chosen, is_thinking=True)
    if output.cut_off and longest > limit and reply_in(output.text, question.layout).needs_room:
        with suppress(Refused):
            output = ask(longest)
    return _as_it_ended(output, question, marking)


def _as_it_ended(output: Output, question: Question, marking: Marking) -> Output:
    """Corrects an output that went on past the end of its answer, whose tokens are then unknown."""
    if output.cut_off and marking.is_complete(question, output.text):
        return Output(output.text, tokens=None)
    return output
