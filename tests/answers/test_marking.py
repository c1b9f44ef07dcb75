"""The rules that pick an answer out of an output and mark it."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from adapterbench.answers.marking import Marking
from adapterbench.answers.questions import Layout, Output, Question, RowProgress
from adapterbench.errors import InputError
from adapterbench.settings.scoring import ScoringOptions
from adapterbench.stats.answers import score_change

LINE = Layout(ends=("<end>",), is_plain_text=True)
TURN = Layout(ends=("<|im_end|>",))
EMPTY_THOUGHT = Layout(ends=("<|im_end|>",), lead="<think>\n\n</think>")
IN_THOUGHT = Layout(ends=("<|im_end|>",), starts_in_thought=True)
SUM = "12 + 30 = 42\n#### 42"


def asking(expected, layout=TURN, tokens=2, **more):
    return Question(0, "Q", [1], [1], [2] * tokens, expected, layout=layout, **more)


def marking_of(*questions, match="auto", pattern=None):
    settings = SimpleNamespace(match=match, answer_pattern=pattern, task="text_generation")
    return Marking.of(SimpleNamespace(settings=settings, scoring=ScoringOptions()), questions)


def mark(question, output, cut_off=False, **settings):
    return marking_of(question, **settings).mark(question, Output(output, None, cut_off))


@pytest.mark.parametrize(
    ("expected", "layout", "output", "right"),
    [
        ("yes", LINE, " yes \nand more", True),
        ("yes", LINE, "\nyes<end>no", True),
        ("yes", LINE, " yes, sir\n", False),
        ("yes", LINE, " Yes\n", False),
        ("a\nb", LINE, "a\nb\nc", True),
        ("yes", TURN, "yes\nand more<|im_end|>", False),
        ("TRUE", TURN, "true", True),
        ("yes<|im_end|>", TURN, "yes", True),
        # Thoughts.
        ("yes", EMPTY_THOUGHT, "<think>\n\n</think>\n\nyes<|im_end|>\n", True),
        ("yes", EMPTY_THOUGHT, "<think>\nno, or...\n</think>\n\nyes<|im_end|>", True),
        ("yes", TURN, "<think>yes</think>no", False),
        ("yes", TURN, "[THINK]no[/THINK]yes", True),
        ("yes", IN_THOUGHT, "no, wait\n</think>\nyes<|im_end|>", True),
        ("yes", IN_THOUGHT, "yes<|im_end|>", True),
        ("<think>one way</think>yes", TURN, "<think>another</think> yes", True),
        # JSON.
        ('{"a": 1, "b": [2]}', TURN, '{\n"b":[2.0],"a":1}<|im_end|>', True),
        ('{"a": 1}', LINE, '{\n  "a": 1\n}\nAnd on it writes', True),
        ('{"a": 1}', TURN, 'Here it is:\n```json\n{"a": 1}\n```', True),
        ('{"a": 1}', TURN, '{"a": true}<|im_end|>', False),
        ('{"a": 1}', TURN, '{"a": 1, "b": 2}', False),
        ('{"a": 1}', TURN, "{'a': 1}", False),
        ("[1, 2]", LINE, "[2, 1]\n", False),
        # Numbers and worked answers.
        ("1", LINE, "1.0\n", True),
        ("1000", TURN, "It costs $1,000.", True),
        ("0.5", TURN, r"So \boxed{\frac{1}{2}} it is, of 2.", True),
        ("-3", TURN, "3", False),
        ("3", TURN, "10-3", True),
        ("007", TURN, "7", False),
        (SUM, TURN, "30 + 12 makes 42\n#### 42", True),
        (SUM, TURN, "12 + 30 = 42\n#### 43", False),
        (SUM, TURN, "The answer is 42, from 12 and 30.", True),
        (SUM, LINE, "First 12.\nThen 30.\n#### 42\nQ: And 1 + 1?\n#### 2", True),
        ("B", TURN, "A is wrong. <answer>B</answer>", True),
    ],
)
def test_what_counts_as_right(expected, layout, output, right):
    assert mark(asking(expected, layout), output).is_right is right


@pytest.mark.parametrize(
    ("answers", "rule"),
    [
        (["yes", "no", "yes"], "exact"),
        (["1", "2.5", "none"], "number"),
        ([SUM, SUM], "number"),
        (["01069", "04103"], "exact"),
        (['{"a": 1}', "[2]"], "json"),
        (["Please send me the lamp today", "Would you kindly fix my radio"], "chrf"),
        (["the card has not yet come"] * 3, "exact"),
    ],
)
def test_the_rule_is_chosen_from_the_answers(answers, rule):
    assert marking_of(*map(asking, answers)).rule == rule


def test_any_accepted_answer_is_right():
    question = asking("NYC", others=("New York",))
    marks = [mark(question, output).is_right for output in ("NYC", "New York", "York")]
    assert marks == [True, True, False]


@pytest.mark.parametrize(("output", "right"), [("It is PARIS.", True), ("Parisian", False)])
def test_contains_looks_for_whole_words(output, right):
    assert mark(asking("Paris"), output, match="contains").is_right is right


def test_a_pattern_picks_its_last_match():
    found = mark(asking("b"), "Label: a? No. Label: b. Done", pattern=r"Label: (\w)")
    assert (found.answer, found.is_right) == ("b", True)
    assert not mark(asking("b"), "b", pattern=r"Label: (\w)").is_right


def test_a_pattern_that_never_ends_is_refused(monkeypatch):
    monkeypatch.setattr("adapterbench.answers.picking._PATTERN_TIMEOUT_S", 0.01)
    with pytest.raises(InputError, match="answer_pattern takes too long"):
        mark(asking("b"), "a" * 60 + "!", pattern="^(a|aa)+$")


@pytest.mark.parametrize(("expected", "output"), [("yes", "<think>yes"), ("42", "so 40 + 2 = 42")])
def test_an_output_that_was_cut_off_before_its_answer_is_wrong(expected, output):
    assert not mark(asking(expected), output, cut_off=True).is_right


def test_each_field_of_an_object_is_marked():
    question = asking('{"n": 1, "to": {"city": "Graz", "zip": 8}}')
    found = mark(question, '{"to": {"city": "Graz", "zip": 9}, "n": 1}')
    assert found.fields == {"n": True, "to.city": True, "to.zip": False}
    assert (found.is_right, found.is_valid_json) == (False, True)


CALLS = [
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}\n</tool_call>',
    '{"name": "weather", "parameters": {"days": 2, "city": "Oslo"}}',
    '[TOOL_CALLS]weather[ARGS]{"days":2,"city":"Oslo"}',
    '[weather(city="Oslo", days=2)]',
    "<function=weather>\n<parameter=city>\nOslo\n</parameter><parameter=days>2</parameter>",
    "<tool_call>weather<arg_key>days</arg_key><arg_value>2</arg_value>"
    "<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>",
]


@pytest.mark.parametrize("call", CALLS)
def test_a_call_of_a_tool_is_marked_by_value_in_any_layout(call):
    question = asking(CALLS[0], tools=("weather", "time"))
    assert mark(question, call).is_right
    wrong = mark(question, call.replace("Oslo", "Rome"))
    assert not wrong.is_right
    assert wrong.fields == {"name": True, "arguments.city": False, "arguments.days": True}
    assert not mark(question, call.replace("weather", "time")).is_right
    assert not mark(question, f"{call}\n{call}").is_right


def test_free_text_gets_chrf():
    question = asking("Please send me the lamp today")
    outputs = (question.expected, "Please send the lamp", "42")
    same, near, far = (mark(question, output).chrf for output in outputs)
    assert same == 1 > near > 0.4 > far == 0


def test_long_free_text_has_no_exact_match_but_long_json_has():
    text = "Please send me the lamp today"
    assert marking_of(asking(text, tokens=48)).has_exact_match
    assert not marking_of(asking(text, tokens=49)).has_exact_match
    assert marking_of(asking("[1]", tokens=600)).has_exact_match


PIECES = st.lists(st.sampled_from(["y", "es", " ", "\n", "<end>", "x"]), max_size=6).map("".join)


@given(PIECES, PIECES)
def test_the_mark_of_a_complete_output_is_never_overturned(start, rest):
    question = asking("yes", LINE)
    if marking_of(question).is_complete(question, start):
        assert mark(question, start + rest).is_right is mark(question, start).is_right


def test_a_change_in_exact_match_is_paired():
    assert score_change([1] * 18 + [0] * 6, [1] * 24).is_below(0)
    assert not score_change([1] * 22 + [0] * 2, [1] * 24).is_below(0)
    same = score_change([1, 0] * 50, [1, 0] * 50)
    assert same.interval == pytest.approx((-0.019, 0.019), abs=1e-3)
    swapped = score_change([1, 0] * 50, [0, 1] * 50)
    assert swapped.interval == pytest.approx((-0.193, 0.193), abs=1e-3)


def test_the_time_left_follows_the_pace_so_far():
    seen = []
    times = iter([0, 0.1, 10, 20])
    progress = RowProgress("answering", 100, seen.append, clock=lambda: next(times))
    for rows in (5, 20, 25):
        progress.advance(rows)
    assert [event.done for event in seen] == [(0, 100), (25, 100), (50, 100)]
    assert [event.seconds_left for event in seen] == [None, 30, 20]


def test_the_time_left_does_not_take_a_slow_base_for_the_adapters_pace():
    seen = []
    times = iter([0, 100, 101, 102])
    models = ["base", "adapter"]
    progress = RowProgress("answering", 10, seen.append, models, clock=lambda: next(times))
    progress.advance(10)
    progress.turn_to("adapter")
    progress.advance(1)
    progress.advance(3)
    assert [(event.detail, event.done, event.seconds_left) for event in seen] == [
        ("base, model 1 of 2", (0, 10), None),
        ("base, model 1 of 2", (10, 10), None),
        ("adapter, model 2 of 2", (1, 10), None),
        ("adapter, model 2 of 2", (4, 10), 3),
    ]


@pytest.mark.parametrize(
    ("saved", "output"),
    [
        ("Ko\u0308ln", "K\u00f6ln"),
        ("1.250,5", "1250.5"),
        ("1 250", "1,250"),
        ("1\u00a0250,00", "1250"),
    ],
)
def test_an_answer_as_another_system_saves_it(saved, output):
    assert mark(asking(saved), output).is_right
    assert not mark(asking(saved), "1.25").is_right
