"""Asks a server for each arm's answers, and marks them. A server gives no loss."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from adapterbench.answers.marking import Question, marked, why_no_exact_match
from adapterbench.engines.servers.interface import Adapter, Server
from adapterbench.engines.transformers.tasks.prompting import Prompter
from adapterbench.engines.transformers.tasks.questions import Questioner
from adapterbench.errors import InputError, first_line
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.events import Note, Progress, Report
from adapterbench.schema.generation import Matches
from adapterbench.worker.timing.countdown import countdown
from adapterbench.worker.timing.loop import retry_while_busy


def questions_for(
    experiment: Experiment, prompter: Prompter, context: float, report: Report
) -> list[Question]:
    """Returns the questions that a server can be scored on, and reports why any are left out."""
    if not (experiment.examples and experiment.settings.quality):
        return []
    try:
        given = list(map(Questioner(prompter).continuing, experiment.examples))
    except InputError as error:
        report(Note(f"The answers could not be scored: {first_line(error)} The times stand."))
        return []
    if reason := why_no_exact_match(given):
        report(Note(f"{reason} A server gives no answer loss either."))
        return []
    usable = [q for q in given if len(q.asked) + q.new_tokens < context]
    lacking = len(given) - len(usable)
    if lacking > 0:
        why = "they do not fit the model's context"
        report(Note(f"The exact match leaves out {lacking} of {len(given)} examples: {why}."))
    return usable


def ask_all(
    server: Server,
    arms: Mapping[str, Adapter],
    questions: Sequence[Question],
    decode: Callable[[list[int]], str] | None,
    report: Report,
) -> Matches:
    outputs = {name: [""] * len(questions) for name in arms}
    # Sorting puts alike prompts together, so the server's cache can serve the start they share.
    alike_together = sorted(enumerate(questions), key=lambda pair: pair[1].asked)
    seconds_left = countdown(len(arms) * len(questions))
    for name, adapter in arms.items():
        for place, question in alike_together:
            report(Progress("answering", next(seconds_left)))
            given = retry_while_busy(partial(server.answer, adapter, question), report)
            if decode and isinstance(given, list):
                outputs[name][place] = decode(given)
            else:
                outputs[name][place] = str(given)
    return marked(questions, outputs)
