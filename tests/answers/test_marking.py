import pytest
from hypothesis import given
from hypothesis import strategies as st

from adapterbench.answers.marking import Question, marked, why_no_exact_match
from adapterbench.stats.answers import match_change

LINE = {"ends": ("<end>",), "ends_with_its_line": True}
TURN = {"ends": ("<|im_end|>",), "lead": "<think>\n\n</think>"}


def asking(expected, frame=LINE, tokens=2):
    return Question("Q", [1], [1], [2] * tokens, expected, **frame)


@pytest.mark.parametrize(
    ("expected", "frame", "output", "right"),
    [
        ("yes", LINE, " yes \nand more", True),
        ("yes", LINE, "\nyes<end>no", True),
        ("yes", LINE, " yes, sir\n", False),
        ("yes", LINE, " Yes\n", False),
        ("a\nb", LINE, "a\nb\nc", True),
        ("yes", TURN, "yes\nand more<|im_end|>", False),
        ("yes", TURN, "<think>\n\n</think>\n\nyes<|im_end|>\n", True),
        ('{"a": 1, "b": [2]}', TURN, '{\n"b":[2.0],"a":1}<|im_end|>', True),
        ('{"a": 1}', TURN, '{"a": true}<|im_end|>', False),
        ("[1, 2]", LINE, "[2, 1]\n", False),
        ("1", LINE, "1.0\n", False),
    ],
)
def test_what_counts_as_right(expected, frame, output, right):
    assert asking(expected, frame).is_right(output) is right


PIECES = st.lists(st.sampled_from(["y", "es", " ", "\n", "<", "end>", "x"]), max_size=6).map(
    "".join
)


@given(PIECES, PIECES)
def test_a_start_that_settles_an_answer_is_never_overturned(start, rest):
    question = asking("yes")
    # An end is one token, so no start stops inside it.
    if question.is_settled_by(start) and not start.endswith("<"):
        assert question.is_right(start + rest) is question.is_right(start)


def test_valid_json_and_the_wrong_answers_are_kept():
    found = marked([asking('{"a": 1}')] * 4, {"x": ['{"a":1}', '{"a": 2}', '{"a":', "No."]})
    assert (found.correct, found.valid_json) == ({"x": [1, 0, 0, 0]}, {"x": 0.5})
    assert [row.given for row in found.wrong["x"]] == ['{"a": 2}', '{"a":', "No."]


def test_the_share_of_valid_json_is_stored_to_six_places():
    assert marked([asking("[1]")] * 3, {"x": ["[1]", "[", "["]}).valid_json == {"x": 0.333333}


@pytest.mark.parametrize(("expected", "longest"), [("Well", 48), ("[1]", 512)])
def test_the_longest_answer_that_is_matched(expected, longest):
    assert why_no_exact_match([asking(expected, tokens=longest)]) is None
    assert why_no_exact_match([asking(expected, tokens=longest + 1)])


def test_long_answers_are_matched_only_as_json():
    assert why_no_exact_match([asking("[1]", tokens=200)]) is None
    assert "about 200 tokens" in why_no_exact_match([asking("Well", tokens=200)])


def test_a_change_in_exact_match_is_paired():
    assert match_change([1] * 18 + [0] * 6, [1] * 24).is_below(0)
    assert not match_change([1] * 22 + [0] * 2, [1] * 24).is_below(0)
    assert match_change([1, 0] * 50, [1, 0] * 50).interval == pytest.approx(
        (-0.019, 0.019), abs=1e-3
    )
    assert match_change([1, 0] * 50, [0, 1] * 50).interval == pytest.approx(
        (-0.193, 0.193), abs=1e-3
    )
