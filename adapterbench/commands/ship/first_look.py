"""The first look: every model answers a few rows, and only those that matter then answer all."""

import random
from collections.abc import Sequence
from dataclasses import replace

from adapterbench.answers.grading import grading
from adapterbench.answers.marking import Marking
from adapterbench.answers.questions import LEAST_LIMIT, Generated, Question
from adapterbench.commands.ship.events import FirstLook, Glanced, ShipOptions
from adapterbench.experiment.arms import ADAPTER
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.events import Event, Report
from adapterbench.schema.generation import Matches

ROWS = 16
_TIMES_THE_LONGEST = 4
_SPARE_TOKENS = 16


def takes_a_first_look(experiment: Experiment) -> bool:
    """Says whether the data has so many rows that a first look saves time."""
    return experiment.scores_answers and len(experiment.examples) > 2 * ROWS


def rows_of_the_look(experiment: Experiment) -> set[int]:
    """Returns rows from all over the data, which may be sorted by its answers."""
    return set(random.Random(0).sample(range(len(experiment.examples)), ROWS))


def is_in_full(experiment: Experiment, arm: str) -> bool:
    return not takes_a_first_look(experiment) or arm in experiment.options_as(ShipOptions).in_full


def questions_for_the_look(experiment: Experiment, questions: Sequence[Question]) -> list[Question]:
    rows = rows_of_the_look(experiment)
    return [question for question in questions if question.row in rows]


def limit_of_the_look(experiment: Experiment, adapters: Generated | None) -> int | None:
    """Returns the most tokens of an output at the first look, given the adapter's own outputs.

    A form that has lost its training writes on and on. Where the adapter gives only a short answer,
    an output of several times that length is not what was trained, however it ends. It counts as
    wrong at the first look, and `--form` scores such a form without this limit.
    """
    chosen = experiment.settings.answer_max_tokens
    if chosen or adapters is None:
        return chosen
    marking = Marking.of(experiment, adapters.questions)
    if marking.rule != "exact" or marking.pattern or marking.needs_whole_outputs:
        return None
    longest = max(output.tokens or LEAST_LIMIT for output in adapters.outputs)
    limit = _TIMES_THE_LONGEST * longest + _SPARE_TOKENS
    return limit if limit < LEAST_LIMIT else None


def marking_the_look(experiment: Experiment, report: Report) -> Report:
    """Returns a `report` that also marks the rows of the first look, apart from the others."""
    if not takes_a_first_look(experiment):
        return report
    rows = rows_of_the_look(experiment)

    def pass_on(event: Event) -> None:
        if isinstance(event, Matches):
            report(FirstLook(event.model_copy(update={"wrong": {}})))

    unsaved = replace(experiment, scoring=replace(experiment.scoring, outputs_file=None))
    mark = grading(unsaved, pass_on)

    def relay(event: Event) -> None:
        if isinstance(event, Glanced):
            mark(event.outputs)
            return
        if isinstance(event, Generated) and event.arm == ADAPTER:
            places = [n for n, question in enumerate(event.questions) if question.row in rows]
            questions = [event.questions[place] for place in places]
            mark(Generated(ADAPTER, questions, [event.outputs[place] for place in places]))
        report(event)

    return relay
