"""The user's own scorer, the file of outputs, and `compare --answers-only`."""

import json
import shutil

import pytest
from peft import LoraConfig
from support import without_ram

import adapterbench
from adapterbench.result import BenchmarkResult
from benchmarks.small_labeller import train_labeller

SCORERS = """
def starts_right(output, row):
    print("chatter")
    return output.strip()[0] == row["completion"].strip()[0]

def half(output, row):
    return 0.5

def fragile(output, row):
    return 1 / (row["prompt"] != "01 b:")

def too_high(output, row):
    return 7
"""


@pytest.fixture(autouse=True)
def scorers(suite):
    (suite / "own.py").write_text(SCORERS)


@pytest.fixture
def compare(cli, labellers, scoring):
    def run(*flags, names=("good", "worse")):
        return cli("compare", *(labellers / name for name in names), *scoring, *flags)

    return run


def saved_rows(suite):
    return list(map(json.loads, (suite / "out.jsonl").read_text().splitlines()))


@pytest.mark.replayed
def test_scores_have_paired_intervals_and_feed_the_gates(compare):
    flags = ["--answers-only", "--scorer=own.py:starts_right", "--json"]
    found = compare(*flags).json()
    good, worse = found["candidates"]
    assert (found["choice"], good["score"], worse["score"]) == ("good", 1, 0.666667)
    assert worse["score_change_ci"][0] < worse["score_change"] < worse["score_change_ci"][1] < 0
    gates = ["--min-score=0.6", "--min-score=0.7", "--threshold=5"]
    assert [compare(*flags, gate).code for gate in gates] == [0, 1, 1]


@pytest.mark.replayed
def test_a_scorer_that_fails_names_the_row_and_loses_no_output(cli, labellers, scoring, suite):
    flags = ["--scorer=own.py:fragile", "--save-outputs=out.jsonl", "--json"]
    [result] = cli(labellers / "worse", *scoring, *flags).json()["results"]
    said = " ".join(result["run_info"]["warnings"])
    assert "own.py:fragile failed on 1 of 48 outputs of adapter" in said
    assert "line 5" in said and "ZeroDivisionError" in said
    rows = saved_rows(suite)
    assert (len(rows), rows[2]["prompt"], rows[2]["expected"]) == (48, "00 c:", "no")
    assert (rows[2]["arms"]["adapter"]["answer"], rows[2]["arms"]["adapter"]["right"]) == (
        "up",
        False,
    )
    assert [row["arms"]["adapter"]["score"] for row in rows[3:6]] == [1, 0, 1]
    assert rows[4]["arms"]["adapter"]["output"].startswith(" on")


@pytest.mark.replayed
def test_a_scorer_that_always_fails_passes_no_gate(compare):
    ran = compare("--answers-only", "--scorer=own.py:too_high", "--min-score=0", "--json")
    assert (ran.code, ran.json()["passed"]) == (1, None)
    assert "not a truth value or a number from 0 to 1" in " ".join(ran.json()["warnings"])


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--scorer=own.py", "name a file and its function"),
        ("--scorer=none.py:half", "there is no file"),
        ("--scorer=own.py:halff", '"half"'),
        ("--save-outputs=out.csv", "ends in .jsonl"),
    ],
)
def test_a_bad_option_is_refused_before_the_run(compare, flag, cause):
    ran = compare(flag)
    assert (ran.code, cause in " ".join(ran.err.split())) == (2, True)


@pytest.mark.replayed
def test_marks_that_were_made_differently_are_not_compared(cli, labellers, scoring):
    ways = {"one": "--scorer=own.py:half", "other": "--scorer=own.py:starts_right"}
    ways["contains"] = "--set=match=contains"
    for name, flag in ways.items():
        [result] = cli(labellers / "good", *scoring, flag, "--json").json()["results"]
        without_ram(BenchmarkResult.model_validate(result)).save(f"{name}.json")
    for old, new in [("one", "other"), ("contains", "one")]:
        ran = cli("diff", f"{old}.json", f"{new}.json", "--threshold=1e9")
        assert (ran.code, "cannot be compared" in ran.said) == (1, True)


def test_a_function_as_the_scorer_in_python(labellers):
    data = labellers / "eval.jsonl"
    result = adapterbench.compare(
        [labellers / "good", labellers / "worse"],
        scorer=lambda output, row: output.startswith(" up"),
        answers_only=True,
        dataset=data,
        answer_max_tokens=4,
    )
    assert [each.score for each in result.comparison.candidates] == [0.333333, 0.666667]
    assert all(arm.overhead_pct is None for arm in result.generation_info.arms.values())


def test_a_tie_is_a_tie_and_equal_weights_are_one_candidate(cli, labellers, scoring, suite):
    shutil.copytree(labellers / "good", suite / "out")
    shutil.copytree(labellers / "good", suite / "out/checkpoint-60")
    base = json.loads((suite / "out/adapter_config.json").read_text())["base_model_name_or_path"]
    config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    train_labeller(suite / "out/checkpoint-50", base, config, steps=50)
    found = cli("compare", "out", *scoring, "--answers-only", "--json").json()
    assert [each["exact_match"] for each in found["candidates"]] == [1, 1]
    assert "has the same weights as" in " ".join(found["warnings"])
    assert "tie on exact match, at 100" in found["advice"]
