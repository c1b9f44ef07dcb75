"""Turns the outputs that a worker reports into marks. It runs in the parent, with the scorer."""

import copy
import numbers
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from adapterbench.answers.marking import Mark, Marking
from adapterbench.answers.questions import Generated, Output, Question, RowProgress, row_ids
from adapterbench.errors import QUOTING, InputError, first_line, show
from adapterbench.experiment.experiment import Experiment
from adapterbench.files import digest, label
from adapterbench.schema.events import Event, Note, Report
from adapterbench.schema.generation import Matches, WrongAnswer
from adapterbench.settings.scoring import Scorer

_WRONG_ANSWERS_KEPT = 5
_CHARACTERS_KEPT = 400
_MOST_FIELDS = 50


def grading(experiment: Experiment, report: Report) -> Report:
    """Returns a `report` that passes on each `Generated` event as the marks of all arms so far."""
    grader = _Grader(experiment, report)

    def relay(event: Event) -> None:
        if isinstance(event, Generated):
            grader.add(event)
        else:
            report(event)

    return relay


@dataclass
class _Graded:
    """One arm's output for one row, and what it got."""

    output: Output
    mark: Mark | None = None
    score: float | None = None
    scorer_error: str | None = None


class _Grader:
    def __init__(self, experiment: Experiment, report: Report) -> None:
        self._experiment = experiment
        self._report = report
        self._questions: dict[int, Question] = {}
        self._by_arm: dict[str, dict[int, _Graded]] = {}

    def add(self, event: Generated) -> None:
        # The first arm's questions decide, so that all arms are marked by one rule.
        self._questions = {each.row: each for each in event.questions} | self._questions
        pairs = zip(event.questions, event.outputs, strict=True)
        graded = {question.row: _Graded(output) for question, output in pairs}
        self._by_arm[event.arm] = graded
        # The outputs are saved first, so that nothing that marks them can lose them.
        self._save_outputs()
        try:
            marking = Marking.of(self._experiment, list(self._questions.values()))
            for question in event.questions:
                each = graded[question.row]
                each.mark = marking.mark(question, each.output)
                each.score = each.mark.chrf
        except InputError as error:
            self._report(Note(f"The answers could not be marked: {error}"))
            return
        try:
            if scorer := self._experiment.scoring.scorer:
                self._apply(scorer, event.arm)
        finally:
            self._save_outputs()
        self._report(self._matches(marking))

    def _apply(self, scorer: Scorer, arm: str) -> None:
        """Scores an arm's outputs. A row on which the scorer fails scores 0, and is named."""
        assert scorer.function
        graded = self._by_arm[arm]
        progress = RowProgress("scoring", len(graded), self._report)
        for row, each in graded.items():
            question = self._questions[row]
            # A copy keeps a scorer that changes its row from changing it for the next arm.
            data = copy.deepcopy(dict(self._experiment.examples[row].row))
            try:
                with redirect_stdout(sys.stderr):
                    value = scorer.function(_up_to_its_end(each.output.text, question), data)
                each.score = _as_score(value)
            except (Exception, SystemExit) as error:
                each.score = 0.0
                each.scorer_error = f"{type(error).__name__}: {first_line(error)}"
            progress.advance()
        if failed := [row for row, each in graded.items() if each.scorer_error]:
            place = self._experiment.examples[failed[0]].place
            self._report(
                Note(
                    f"The scorer {scorer.name} failed on {len(failed)} of {len(graded)} outputs of "
                    f"{arm}, which score 0. The first is {place}, with an error."
                    f"{QUOTING}{graded[failed[0]].scorer_error}"
                )
            )

    def _matches(self, marking: Marking) -> Matches:
        """Returns the marks of all arms, on the rows that all of them answered."""
        experiment = self._experiment
        marked = {
            arm: graded
            for arm, graded in self._by_arm.items()
            if all(each.mark for each in graded.values())
        }
        rows = [row for row in sorted(self._questions) if all(row in g for g in marked.values())]
        all_ids = row_ids(experiment.examples)
        ids = [all_ids[row] for row in rows]
        scorer = experiment.scoring.scorer
        found = Matches(
            examples=digest(ids),
            rows=ids,
            rule=marking.rule,
            accepts_several=any(self._questions[row].others for row in rows),
            answer_pattern=marking.pattern,
            answer_max_tokens=experiment.settings.answer_max_tokens,
            scorer=scorer.name if scorer else None,
            scorer_version=scorer.version if scorer else None,
            correct={},
        )
        for arm, graded in marked.items() if rows else ():
            self._add_arm(found, arm, {row: graded[row] for row in rows}, marking)
        return found

    def _add_arm(
        self, found: Matches, arm: str, graded: Mapping[int, _Graded], marking: Marking
    ) -> None:
        marks = [each.mark for each in graded.values() if each.mark]
        if marking.has_exact_match:
            found.correct[arm] = [int(mark.is_right) for mark in marks]
        scores = [round(each.score, 6) for each in graded.values() if each.score is not None]
        failures = sum(each.scorer_error is not None for each in graded.values())
        if failures:
            found.scorer_failures[arm] = failures
        if scores and failures < len(scores):
            found.scores[arm] = scores
        found.reworded[arm] = [int(mark.is_reworded) for mark in marks]
        if valid := [mark.is_valid_json for mark in marks if mark.is_valid_json is not None]:
            found.valid_json[arm] = round(fmean(valid), 6)
        if shares := _shares_by_field(marks):
            found.fields[arm] = shares
        tokens = [each.output.tokens for each in graded.values() if each.output.tokens is not None]
        if len(tokens) == len(graded):
            found.tokens[arm] = round(fmean(tokens), 3)
        found.cut_off[arm] = sum(each.output.cut_off for each in graded.values())
        found.wrong[arm] = self._wrong_answers(graded)

    def _wrong_answers(self, graded: Mapping[int, _Graded]) -> list[WrongAnswer]:
        """Returns the first few wrong answers, or where there are scores the lowest."""
        wrong = []
        for row, each in sorted(graded.items(), key=lambda pair: pair[1].score or 0):
            assert each.mark
            is_right = each.mark.is_right if each.score is None else each.score == 1
            if not is_right:
                question = self._questions[row]
                wrong.append(
                    WrongAnswer(
                        prompt=question.text[-_CHARACTERS_KEPT:],
                        expected=question.expected[:_CHARACTERS_KEPT],
                        given=each.mark.answer[:_CHARACTERS_KEPT],
                    )
                )
        return wrong[:_WRONG_ANSWERS_KEPT]

    def _save_outputs(self) -> None:
        file = self._experiment.scoring.outputs_file
        if file is None:
            return
        try:
            file.write(self._experiment.name, list(map(self._saved_row, sorted(self._questions))))
        except OSError as error:
            self._report(Note(f"--save-outputs: {label(file.path)}: {error.strerror}."))

    def _saved_row(self, row: int) -> dict[str, Any]:
        question = self._questions[row]
        arms = {}
        for arm, graded in self._by_arm.items():
            if each := graded.get(row):
                arms[arm] = {
                    "output": _up_to_its_end(each.output.text, question),
                    "answer": each.mark.answer if each.mark else None,
                    "right": each.mark.is_right if each.mark and question.expected else None,
                    "score": each.score,
                    "scorer_error": each.scorer_error,
                    "tokens": each.output.tokens,
                    "cut_off": each.output.cut_off,
                }
        return {
            "experiment": self._experiment.name,
            "place": self._experiment.examples[row].place,
            "prompt": question.text,
            "expected": question.expected,
            "also_accepted": list(question.others),
            "arms": arms,
        }


def _up_to_its_end(output: str, question: Question) -> str:
    """Takes the end of the turn off an output, as decoding it for a user would."""
    for end in question.layout.ends:
        output = output.removesuffix(end)
    return output


def _as_score(value: object) -> float:
    if isinstance(value, numbers.Real | np.bool_) and 0 <= float(value) <= 1:
        return float(value)
    raise ValueError(f"it returned {show(value)}, and not a truth value or a number from 0 to 1")


def _shares_by_field(marks: Sequence[Mark]) -> dict[str, float]:
    """Returns the share right of each field, among the rows that expect it.

    A field that only one row has is left out, since its name is more likely data than a field.
    """
    by_field: dict[str, list[bool]] = {}
    for mark in marks:
        for name, is_right in mark.fields.items():
            by_field.setdefault(name, []).append(is_right)
    shared = [(name, rights) for name, rights in by_field.items() if len(rights) > 1]
    return {name: round(fmean(rights), 6) for name, rights in shared[:_MOST_FIELDS]}
