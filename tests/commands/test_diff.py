import itertools
import json
import shlex
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_up import made_up, save
from markdown_it import MarkdownIt
from support import ROOT, git

from adapterbench import load
from adapterbench.commands.diff.analysis import diff
from adapterbench.schema.generation import ArmResult
from adapterbench.schema.sections import IntervalParts
from adapterbench.stats.estimate import Estimate, difference
from adapterbench.stats.overhead import overall
from adapterbench.storage.result_sets import Entry, ResultSet
from adapterbench.views.document import Grid, Items
from adapterbench.views.markdown import markdown
from benchmarks.precision import generations_of
from benchmarks.small_model import LORA

UNVERSIONED = {
    "run_info": {"status": "success", "hardware": {"accelerator_type": "cpu"}},
    "generation_info": {"overall": {"inference_overhead_pct": 26.5}},
}


def between(old, new, threshold=1.0):
    result_sets = (
        ResultSet("side", [Entry(result, "file") for result in side]) for side in (old, new)
    )
    return diff(*result_sets, threshold)


def by_name(run):
    return {change["name"]: change for change in run.json()["experiments"]}


def test_a_regression_in_all_three_forms(cli):
    save("old", made_up("a"), made_up("b"), made_up("gone"))
    save(
        "new", made_up("a", 9, 2, rank=16, peft="2.0"), made_up("b", 5, 2, peft="2.0"), made_up("c")
    )
    run = cli("diff", "old", "new", "--json")
    changes = by_name(run)
    assert (run.code, run.json()["regressions"], run.json()["comparisons"]) == (1, 1, 2)
    assert [change["status"] for change in changes.values()] == [
        *("compared", "compared", "added", "removed")
    ]
    arm = changes["a"]["arms"]["adapter"]
    assert arm["change_ci_points"][0] < 4 < arm["change_ci_points"][1]
    assert (arm["verdict"], arm["figures"]["adapter_size_mb"]) == ("slower", [2, 4])
    assert not changes["b"]["regression"]
    for form in ([], ["--markdown"]):
        run = cli("diff", "old", "new", *form)
        assert run.code == 1
        for words in ("1 regression", "r 8 to 16 (a)", 'peft "1.0" to "2.0" (all)', "508 to 516"):
            assert words in run.out
    assert "| a | adapter | +" in run.out
    assert cli("diff", "old", "new", "--threshold", "5").code == 0
    assert cli("diff", "new", "old").code == 0


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"cpu": "Other CPU"}, "cpu_model"),
        ({"model_id": "other/model"}, "model_id"),
        ({"batch_size": 4}, "batch_size"),
        ({"prompt": "Other words"}, "prompts"),
    ],
)
def test_unlike_runs_raise_no_alarm(change, key):
    found = between([made_up()], [made_up(overhead=50, day=2, **change)])
    [own] = found.experiments
    assert (own.status, found.regressions) == ("not comparable", 0)
    assert [difference.key for difference in own.unlike] == [key]
    assert own.arms["adapter"].change_points is None


def test_a_longer_budget_is_no_reason_not_to_compare():
    [own] = between([made_up()], [made_up(day=2, time_budget_s=300.0, rounds=9)]).experiments
    assert (own.status, [d.key for d in own.differs]) == ("compared", ["time_budget_s"])


def test_a_new_failure_is_a_regression_and_an_old_one_is_not():
    broken = made_up(day=2, error="it broke")
    assert between([made_up()], [broken]).experiments[0].error == "it broke"
    assert between([made_up()], [broken]).regressions == 1
    assert between([made_up(error="it broke")], [broken]).regressions == 0
    assert between([broken], [made_up(day=3)]).experiments[0].status == "mended"


def test_bare_it_compares_main_with_the_newest_local_results(cli, repository, suite):
    save("results", made_up("a"), made_up("b"), made_up("c", day=5))
    first = repository()
    git(suite, "switch", "-c", "work")
    save("temporary_results", made_up("a", 20, 3), made_up("c", 20, 4), made_up("d"))
    made_up("a", 5, 2).save("temporary_results/a.20260102T120000Z.json")
    running = made_up("b", 90, 9)
    running.run_info.status = type(running.run_info.status).RUNNING
    running.save("temporary_results/b.running.json")
    run = cli("diff", "--json")
    statuses = {name: change["status"] for name, change in by_name(run).items()}
    assert statuses == {"a": "compared", "b": "unchanged", "c": "unchanged", "d": "added"}
    assert run.code == 1

    save("results", made_up("a", 20, 3))
    git(suite, "commit", "-am", "Measure again")
    assert cli("diff", first, "HEAD").code == 1
    assert cli("diff", "HEAD", "main").code == 0
    assert list(by_name(cli("diff", "main:results/a.json", "results", "--json"))) == ["a"]


def test_unversioned_results_are_too_noisy_to_judge(cli, suite):
    (suite / "first.json").write_text(json.dumps(UNVERSIONED).replace("26.5", "-8.5"))
    (suite / "second.json").write_text(json.dumps(UNVERSIONED))
    made_up().save("ours.json")
    for old in ("first.json", "ours.json"):
        run = cli("diff", old, "second.json")
        assert (run.code, "too noisy to judge" in run.out, "+26.5%" in run.out) == (0, True, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mian", "results"], 'Did you mean "main"'),
        (["main:nowhere"], "has no result at"),
        (["results/a.jsn.json", "results"], 'Did you mean "a.json"'),
        (["bad.json", "results/a.json"], "bad.json: not valid JSON"),
        (["--threshold", "-1"], "0 or more"),
        (["--", "--output=x"], "no file, folder or git ref"),
    ],
)
def test_bad_input(cli, repository, suite, arguments, message):
    save("results", made_up("a"))
    (suite / "bad.json").write_text("{")
    repository()
    run = cli("diff", *arguments)
    assert (run.code, message in run.err) == (2, True), run.err


def test_without_git_both_sides_are_needed_and_damage_is_named(cli, suite):
    assert "diff OLD NEW" in cli("diff").err
    save("old", made_up("a"))
    (suite / "old/b.json").write_text("[")
    run = cli("diff", "old", "old")
    assert (run.code, "old/b.json: not valid JSON" in run.out) == (2, True)


@pytest.mark.parametrize("rounds", [1, 2, 6, 25])
def test_the_stored_intervals_give_back_the_estimate(rounds):
    stored = load(made_up(rounds=rounds).save("a.json"))
    expected = overall(generations_of(stored), "adapter").half_width(0.9995)
    assert stored.generation_info.arms.get("adapter", ArmResult()).estimate.half_width(
        0.9995
    ) == pytest.approx(expected, rel=0.03)


def test_false_alarms_are_controlled_over_a_whole_suite():
    """Unchanged experiments, whose runs scatter just as their intervals say."""
    rng, template = np.random.default_rng(0), made_up()
    parts = IntervalParts(within_sd=1.0, degrees_of_freedom=1000, between_sd=0.0)
    template.generation_info.by_category = {}

    def run(name):
        result = template.model_copy(deep=True)
        result.run_info.experiment_name, result.run_info.duration = name, rng.random()
        arm = result.generation_info.arms["adapter"]
        arm.overhead_pct, arm.interval_parts = rng.normal(5, 1), parts
        return result

    pool = [[run(f"e{n}") for n in range(20)] for _ in range(16)]
    alarms = [between(old, new).regressions > 0 for old, new in itertools.permutations(pool, 2)]
    # With plain 95% intervals, four diffs in ten would raise one.
    assert np.mean(alarms) < 0.1


def test_intervals_widen_with_the_size_of_the_suite():
    def width(count):
        old, new = ([made_up(f"e{n}", day=day) for n in range(count)] for day in (1, 2))
        return np.ptp(between(old, new).experiments[0].arms["adapter"].change_ci_points)

    assert width(10) > 1.3 * width(1)


estimates = st.builds(Estimate, st.floats(-50, 500), st.floats(0, 100), st.floats(1, 50))


@given(estimates, estimates)
def test_a_difference_is_symmetric(one, other):
    forth, back = difference(one, other), difference(other, one)
    assert (forth.value, forth.half_width()) == pytest.approx((-back.value, back.half_width()))


@given(st.text("ab |`*_<>[]()!#@:&~$\\-+=.1w", min_size=1).map(str.strip).filter(bool))
def test_any_text_stays_plain_in_markdown(text):
    source = markdown([Grid(["Name", "End"], [[text, "end"]]), Items([text])])
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(source)
    shown = [token.children for token in tokens if token.type == "inline"][2:]
    assert {child.type for children in shown for child in children} <= {"text", "code_inline"}
    texts = ["".join(child.content for child in children) for children in shown]
    assert texts == [text.replace("\\|", "\\ |"), "end", text]


@pytest.mark.slow
def test_diff_and_report_import_no_torch(suite):
    save("results", made_up("a"), made_up("b", 9))
    for arguments in (["diff", "results", "results"], ["report"]):
        command = [sys.executable, "-X", "importtime", ROOT / "run.py", *arguments]
        imports = subprocess.run(command, check=True, capture_output=True, text=True).stderr
        names = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
        assert "pydantic" in names
        assert names.isdisjoint({"torch", "transformers", "peft"})


def test_what_it_cannot_compare_comes_with_a_command_that_can(experiment, repository, cli, suite):
    folder = experiment()
    commit = repository()
    cli(folder)
    git(suite, "add", "-A")
    git(suite, "commit", "-m", "Measure")
    git(suite, "switch", "-c", "work")
    cli(experiment(LORA | {"r": 16}, batch_size=2, prompts={"a": ["Other"]}))
    [change] = cli("diff", "main", "temporary_results", "--json").json()["experiments"]
    command = change["compare_command"]
    assert command.startswith(
        f"adapterbench compare {commit[:12]}:experiments/lora/tiny experiments/lora/tiny"
    )
    assert command in cli("diff", "main", "temporary_results").out
    run = cli(*shlex.split(command)[1:], "--json")
    old, new = run.json()["candidates"]
    assert (run.code, new["adapter_size_mb"] > old["adapter_size_mb"]) == (0, True)


@pytest.mark.parametrize(("rise", "close"), [(0, False), (1.2, True), (9, False)])
def test_only_a_close_alarm_asks_to_be_settled(cli, rise, close):
    save("old", made_up())
    save("new", made_up(overhead=5 + rise, day=2))
    assert ("adapterbench compare OLD_FOLDER" in cli("diff", "old", "new").out) is close


def test_a_long_diff_gives_all_figures_only_of_what_regressed(cli):
    steady = [made_up(f"steady-{number}") for number in range(10)]
    save("old", made_up("worse"), *steady)
    save("new", made_up("worse", 19, 2), *(made_up(f"steady-{n}", 5, 2) for n in range(10)))
    figures = cli("diff", "old", "new").out.partition("Memory, size and quality")[2]
    assert "worse" in figures and "steady" not in figures.partition("-v adds")[0]
    assert "steady-9" in cli("diff", "old", "new", "-v").out.partition("Memory, size")[2]
