"""The rules by which an output is marked against the expected answers."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from statistics import fmean, median
from unicodedata import normalize

from adapterbench.answers.picking import Reply, by_pattern, final_answer, reply_in, without_fence
from adapterbench.answers.questions import Output, Question
from adapterbench.answers.values import are_equal, as_number, calls_in, fields_right, numbers_in
from adapterbench.experiment.experiment import Experiment
from adapterbench.jsonfile import object_or_list_in
from adapterbench.settings.config import BenchmarkConfig, Rule

# Two right answers that are longer than this would differ in their wording.
_LONGEST_EXACT_TOKENS = 48
# Answers of this many words or characters are free text, unless they repeat as labels do.
_WORDS_OF_FREE_TEXT = 5
_CHARACTERS_OF_FREE_TEXT = 60


@dataclass(frozen=True)
class Mark:
    answer: str
    """The final answer, as it was picked out of the output."""
    is_right: bool
    chrf: float | None = None
    is_reworded: bool = False
    """Whether the model answers in words of its own, which the loss would hold against it."""
    is_valid_json: bool | None = None
    fields: Mapping[str, bool] = field(default_factory=dict)
    """For an object or a call of a tool, whether each field is right."""


@dataclass(frozen=True)
class Marking:
    """How the outputs of one run are ended, picked and marked."""

    rule: Rule
    is_auto: bool = False
    """Whether the rule was chosen from the answers. A row of JSON is then marked by value."""
    pattern: str | None = None
    has_exact_match: bool = True
    """Whether a share of right answers says anything, which for long free text it does not."""
    needs_whole_outputs: bool = False
    """Whether the user's own scorer reads the outputs, so that none may be ended early."""

    @classmethod
    def of(cls, experiment: Experiment, questions: Sequence[Question]) -> "Marking":
        settings = experiment.settings
        answered = [question for question in questions if question.expected]
        rule = _rule_for(answered, settings) if settings.match == "auto" else settings.match
        lengths = [len(question.answer) for question in answered]
        is_long_text = rule == "chrf" and median(lengths or [0]) > _LONGEST_EXACT_TOKENS
        return cls(
            rule=rule,
            is_auto=settings.match == "auto",
            pattern=settings.answer_pattern,
            has_exact_match=bool(answered) and not is_long_text,
            needs_whole_outputs=experiment.scoring.scorer is not None,
        )

    def is_complete(self, question: Question, output: str) -> bool:
        """Says whether generation can stop here, since nothing that follows would be marked."""
        reply = reply_in(output, question.layout)
        if reply.has_ended:
            return True
        if reply.is_thinking or self.needs_whole_outputs:
            return False
        return self._end_in_plain_text(question, reply.text) is not None

    def mark(self, question: Question, output: Output) -> Mark:
        """Marks an output against the accepted answer that it comes nearest to."""
        reply = reply_in(output.text, question.layout)
        text = reply.text[: self._end_in_plain_text(question, reply.text)]
        if reply.is_thinking and output.cut_off:
            text = ""
        marks = [
            self._against(question, expected, text, output.cut_off)
            for expected in _accepted(question)
        ]
        best = max(marks, key=lambda mark: (mark.is_right, mark.chrf or 0))
        written = output.text.lstrip().removeprefix(question.layout.lead).lstrip()
        is_in_own_words = not written.startswith(question.expected)
        thinks_unasked = reply.has_thought and not _expected_reply(question).has_thought
        return replace(
            best,
            is_reworded=thinks_unasked or (best.is_right and is_in_own_words),
            is_valid_json=marks[0].is_valid_json,
        )

    def _against(self, question: Question, expected: str, text: str, cut_off: bool) -> Mark:
        # macOS may save an accented letter as two characters, which no model writes.
        expected, text = normalize("NFC", expected), normalize("NFC", text)
        if self.pattern:
            text = by_pattern(self.pattern, text) or ""
            expected = by_pattern(self.pattern, expected) or expected
        rule = self._rule_of_row(question, expected)
        if rule == "json":
            mark = _mark_calls(question, text) if question.tools else _mark_json(expected, text)
        elif rule == "chrf":
            if cut_off and question.layout.is_plain_text:
                text = text[: _end_of_lines(text, expected.count("\n") + 1)]
            return _mark_free_text(expected, text)
        elif rule == "number":
            mark = _mark_number(expected, text, cut_off)
        elif rule == "contains":
            mark = _mark_containing(expected, text)
        else:
            mark = _mark_exactly(expected, text)
        return replace(mark, chrf=float(mark.is_right)) if self.rule == "chrf" else mark

    def _rule_of_row(self, question: Question, expected: str) -> Rule:
        """Returns the rule for one expected answer, which need not be of the data's usual kind."""
        if self.is_auto or self.rule == "json":
            if question.tools or _is_json(expected):
                return "json"
            if self.rule == "json":
                return "exact"
        if self.rule == "number" and _expected_number(expected) is None:
            return "exact"
        return self.rule

    def _end_in_plain_text(self, question: Question, text: str) -> int | None:
        """Returns where an answer ends that has no turn to end, or None if it has not yet.

        A model that was trained on plain text may write on for ever, so its answer ends with the
        line that completes it.
        """
        if self.pattern or not question.layout.is_plain_text:
            return None
        expected = _expected_reply(question).text.strip()
        rule = self._rule_of_row(question, expected)
        if rule == "chrf":
            return None
        line_ends = [found.start() for found in re.finditer("\n", text)]
        if rule == "json" and text.startswith(("{", "[", "```")):
            return next((end for end in line_ends if _is_json(text[:end])), None)
        if rule == "number" and line_ends and as_number(text[: line_ends[0]]) is not None:
            is_worked = final_answer(expected) is not None
            if not is_worked:
                return line_ends[0]
        if rule == "number" or final_answer(expected) is not None:
            return next((end for end in line_ends if final_answer(text[:end]) is not None), None)
        return _end_of_lines(text, expected.count("\n") + 1)


def _rule_for(questions: Sequence[Question], settings: BenchmarkConfig) -> Rule:
    """Chooses the rule that fits most of the expected answers."""
    if not questions or settings.task == "forward":
        return "exact"
    texts = [_expected_reply(question).text.strip() for question in questions]
    if settings.answer_pattern:
        texts = [by_pattern(settings.answer_pattern, text) or text for text in texts]
    pairs = zip(questions, texts, strict=True)
    if _mostly(bool(question.tools) or _is_json(text) for question, text in pairs):
        return "json"
    if _mostly(final_answer(text) is not None for text in texts):
        texts = [final_answer(text) or text for text in texts]
    # Leading zeros belong to a code, such as a postal one, and not to a number.
    if _mostly(as_number(text) is not None and not re.match(r"0\d", text) for text in texts):
        return "number"
    is_long = median(map(len, texts)) >= _CHARACTERS_OF_FREE_TEXT
    is_wordy = median(len(text.split()) for text in texts) >= _WORDS_OF_FREE_TEXT
    mostly_differ = len(set(texts)) > len(texts) / 2
    return "chrf" if is_long or (is_wordy and mostly_differ) else "exact"


def _mostly(truths: Iterable[bool]) -> bool:
    return fmean(truths) > 0.5


def _expected_reply(question: Question) -> Reply:
    """Reads the expected answer as an output, since it may hold a thought or an end token too."""
    return reply_in(question.expected, replace(question.layout, starts_in_thought=False))


def _accepted(question: Question) -> list[str]:
    return [_expected_reply(question).text.strip(), *map(str.strip, question.others)]


def _end_of_lines(text: str, lines: int) -> int | None:
    """Returns where the text's first `lines` lines end, or None if they have not all ended."""
    ends = [found.start() for found in re.finditer("\n", text)]
    return ends[lines - 1] if len(ends) >= lines else None


def _is_json(text: str) -> bool:
    return object_or_list_in(_unfenced_whole(text)) is not None


def _unfenced_whole(text: str) -> str:
    """Takes the fence off a text that is one code block. Prose around a block is left as it is."""
    return without_fence(text) if text.lstrip().startswith("```") else text


def _expected_number(expected: str) -> Fraction | None:
    return as_number(final_answer(expected) or expected)


def _mark_exactly(expected: str, text: str) -> Mark:
    wanted = final_answer(expected) or expected
    answer = final_answer(text) or text.strip()
    # JSON, Python and spreadsheets each spell a truth value in their own way.
    if wanted.lower() in ("true", "false"):
        return Mark(answer, is_right=answer.lower() == wanted.lower())
    return Mark(answer, is_right=answer == wanted or text.strip() == expected)


def _mark_containing(expected: str, text: str) -> Mark:
    """Marks an output right if it holds the answer as whole words, in any letter case."""
    wanted = re.escape(final_answer(expected) or expected)
    # Scripts without spaces have no edges of words.
    found = re.search(rf"(?<![A-Za-z\d]){wanted}(?![A-Za-z\d])", text, re.IGNORECASE)
    return Mark(text.strip(), is_right=found is not None)


def _mark_number(expected: str, text: str, cut_off: bool) -> Mark:
    """Marks the first number after a marker, or else the last number of an output that ended."""
    if (result := final_answer(text)) is not None:
        answer = result
        given = numbers_in(result)[:1]
    else:
        answer = text.strip()
        is_unfinished = cut_off and as_number(answer) is None
        given = [] if is_unfinished else numbers_in(answer)[-1:]
    return Mark(answer, is_right=given == [_expected_number(expected)])


def _mark_json(expected: str, text: str) -> Mark:
    expected = _unfenced_whole(expected)
    wanted = object_or_list_in(expected)
    answer = text.strip() if _is_json(text) and "```" not in text[:3] else without_fence(text)
    strict = object_or_list_in(answer, allow_python=False)
    # An output in Python's spelling is right only if the data spells it exactly so.
    given = wanted if answer == expected else strict
    return Mark(
        answer,
        is_right=are_equal(given, wanted),
        is_valid_json=strict is not None,
        fields=fields_right(given, wanted),
    )


def _mark_calls(question: Question, text: str) -> Mark:
    expected = _expected_reply(question).text
    wanted = calls_in(expected, question.tools)
    given = calls_in(text, question.tools)
    if not all(call["arguments"] for call in wanted) or not wanted:
        # There are no arguments, or the template writes them in a layout that is not known here.
        is_right = "".join(text.split()) == "".join(expected.split())
        return Mark(text.strip(), is_right=is_right)
    fields: dict[str, bool] = {}
    for place, call in enumerate(wanted):
        ours = given[place] if place < len(given) else None
        for name, is_right in fields_right(ours, call).items():
            fields[name] = fields.get(name, True) and is_right
    return Mark(text.strip(), is_right=are_equal(given, wanted), fields=fields)


def _mark_free_text(expected: str, text: str) -> Mark:
    # It is imported here, since most runs mark no free text.
    from sacrebleu import sentence_chrf

    answer = text.strip()
    return Mark(
        answer, is_right=answer == expected, chrf=sentence_chrf(answer, [expected]).score / 100
    )
