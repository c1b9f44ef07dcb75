import math
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import run_here, silent, synthetic

from adapterbench.engines.transformers.passes import timing
from adapterbench.experiment.arms import ArmSpec
from adapterbench.experiment.loading import load_one
from adapterbench.experiment.sweep import parse_sweeps
from adapterbench.runner.selection import select
from adapterbench.schema.events import Timed
from adapterbench.settings.config import BenchmarkConfig
from adapterbench.settings.layers import parse_assignments
from adapterbench.stats.overhead import overall, paired_times
from adapterbench.stats.samples import Generation, with_arms
from adapterbench.worker.timing.goals import Need, Precision, Runs
from adapterbench.worker.timing.plan import Plan
from adapterbench.worker.timing.rule import StoppingRule

ALONE = [ArmSpec("base"), ArmSpec("adapter"), ArmSpec("merged", form_of="adapter")]


GROUP = [ArmSpec("base"), ArmSpec("quick", member="a"), ArmSpec("slow", member="b")]


def follow(seconds_each, counts, **settings):
    aim, given = settings.get("precision_pct"), BenchmarkConfig(**settings)
    goal = Precision(aim) if aim else Runs(given.num_inference_runs)
    rule = StoppingRule(goal, given.time_budget_s or math.inf)
    plan = Plan(rule, [ArmSpec("base"), ArmSpec("adapter")], counts)
    generation = synthetic(np.random.default_rng(0), noise=silent)[0]
    order, left = [], []
    for category, prompt, _ in plan:
        order.append(f"{category}{prompt}")
        left.append(plan.seconds_left())
        plan.record(Timed(replace(generation, category=category)), seconds_each)
    return order, left, plan.stopped_by()[None]


def test_every_prompt_runs_as_often_as_asked_with_categories_interleaved():
    order, left, reason = follow(1, {"a": 2, "b": 1}, num_inference_runs=2, time_budget_s=None)
    assert order == ["a0", "b0", "a1", "b0", "a0", "a1"]
    assert left == [None, 5, 4, 3, 2, 1]
    assert reason == "num_inference_runs"


@pytest.mark.parametrize("seconds_each", [1, 15])
def test_the_budget_bounds_a_slow_method(seconds_each):
    order, _, reason = follow(seconds_each, {"a": 9, "b": 9}, time_budget_s=60)
    assert (len(order) * seconds_each, reason) == (60, "time_budget_s")


def test_every_category_is_timed_whatever_the_budget():
    assert follow(100, {"a": 9, "b": 9}, time_budget_s=1)[0] == ["a0", "b0"]


def test_an_aim_ends_sampling_unless_it_is_out_of_reach():
    order, _, reason = follow(1, {"a": 1}, precision_pct=1, num_inference_runs=1)
    assert (len(order), reason) == (6, "precision_pct")
    order, _, reason = follow(1, {"a": 1}, precision_pct=0.01, time_budget_s=40)
    assert (len(order), reason) == (40, "time_budget_s")


def planned(arms, seconds, rule):
    """Yields the plan and the arms that were due, after each generation."""
    plan = Plan(rule, arms, {"c": 1})
    for due in plan:
        times = {arm: [[seconds.get(arm, 1)]] for arm in due.arms}
        took = sum(seconds.get(arm, 1) for arm in due.arms)
        plan.record(Timed(Generation("c", 0, 1, {"decode": times})), took)
        yield plan, due.arms


def rounds_by_arm(arms, seconds, rule):
    rounds = Counter(arm for _, due in planned(arms, seconds, rule) for arm in due)
    return [rounds[arm.name] for arm in arms]


@pytest.mark.parametrize(
    ("checked", "budget", "rounds"),
    [(["merged"], 22, [10, 10, 2]), ([], 22, [7, 7, 7]), (["merged"], 30, [10, 10, 10])],
)
def test_an_arm_that_does_the_bases_work_yields_when_time_is_short(checked, budget, rounds):
    assert rounds_by_arm(ALONE, {}, StoppingRule(Runs(10), budget, checked=checked)) == rounds


@pytest.mark.parametrize(("aim", "checked"), [(None, {"merged"}), (1, set())])
def test_only_such_an_arm_may_yield_and_never_under_an_aim(experiment, monkeypatch, aim, checked):
    rules = []
    monkeypatch.setattr(
        timing, "time_arms", lambda lineup, requests, rule, report: rules.append(rule)
    )
    run_here(experiment(precision_pct=aim, arms=["adapter", "merged", "control"], quality=False))
    assert [set(rule.checked) for rule in rules] == [checked]


def test_a_check_takes_one_generation_of_the_first_category():
    plan = Plan(StoppingRule(Runs(10), 13, checked=["merged"]), ALONE, {"a": 1, "b": 1, "c": 1})
    order = []
    for due in plan:
        order.append(due.category + "m" * ("merged" in due.arms))
        times = {"decode": {arm: [[1]] for arm in due.arms}}
        plan.record(Timed(Generation(due.category, 0, 1, times)), len(due.arms))
    assert order == ["am", "b", "c", "a", "b", "c"]


def test_an_arm_that_fails_its_check_is_timed_in_full():
    rule = StoppingRule(Runs(20), 31, checked=["merged"])
    base, _, merged = rounds_by_arm(ALONE, {"merged": 1.2}, rule)
    # Its second generation, in the sixth round, gives it the interval that shows the difference.
    assert merged == base - 4


def noisy_group(rng, goal, noise, overhead=0.0, budget=1000):
    """Times members whose steps scatter by `noise`, and returns the plan and the generations."""
    arms = [ArmSpec("base"), *(ArmSpec(name, member=name) for name in noise)]
    plan, taken = Plan(StoppingRule(goal, budget), arms, {"a": 3, "b": 3}), []
    for due in plan:
        steps = {arm: np.exp(rng.normal(0, noise.get(arm, 0.01), (40, 1))) for arm in due.arms}
        times = {
            arm: (each * (1 + overhead / 100 * (arm != "base"))).tolist()
            for arm, each in steps.items()
        }
        taken.append(Generation(due.category, due.input, 1, {"decode": times}))
        plan.record(Timed(taken[-1]), len(due.arms))
    return plan, taken


@pytest.mark.parametrize(("goal", "quiet_rounds"), [(Need(True), 1), (Precision(2), 6)])
def test_a_member_leaves_its_group_once_its_own_interval_will_do(goal, quiet_rounds):
    noise = {"quiet": 0.01, "noisy": 0.25, "hopeless": 2}
    plan, taken = noisy_group(np.random.default_rng(0), goal, noise, budget=200)
    rounds = {name: len(with_arms(taken, name)) / 2 for name in noise}
    assert quiet_rounds == rounds["quiet"] < rounds["noisy"] < rounds["hopeless"]
    assert overall(taken, "noisy").half_width() <= 2
    assert list(plan.stopped_by().values()) == [goal.reason, goal.reason, "time_budget_s"]


def test_a_large_overhead_needs_only_a_tenth_of_itself():
    _, taken = noisy_group(np.random.default_rng(0), Need(True), {"slow": 0.05}, overhead=300)
    assert (len(taken), overall(taken, "slow").half_width() > 10) == (2, True)


def test_the_users_own_prompts_are_all_timed():
    _, taken = noisy_group(np.random.default_rng(0), Need(False), {"quiet": 0.01})
    assert [(g.category, g.prompt) for g in taken] == [(c, n) for n in range(3) for c in "ab"]


@pytest.mark.slow
@pytest.mark.parametrize("overhead", [0, 20])
def test_stopping_by_need_keeps_the_figure_and_the_coverage(overhead):
    found = []
    for rng in map(np.random.default_rng, range(200)):
        _, taken = noisy_group(rng, Need(True), {"arm": 0.06}, overhead)
        found.append(overall(taken, "arm"))
    # The noise is symmetric in its logarithm, which raises the arm's mean a little.
    truth = (100 + overhead) * math.exp((0.06**2 - 0.01**2) / 2) - 100
    assert np.mean([each.value for each in found]) == pytest.approx(truth, abs=0.12)
    assert np.mean([abs(each.value - truth) <= each.half_width() for each in found]) >= 0.93


def test_only_a_suite_that_sets_no_length_is_timed_by_need(experiment):
    folders = [str(experiment(name=f"m/{name}", num_inference_runs=10)) for name in "ab"]
    for folder in folders:
        params = Path(folder, "benchmark_params.json")
        params.write_text(params.read_text().replace('"num_inference_runs": 10, ', ""))

    def rule(paths, *assignments, longer=1):
        selection = select(paths, parse_assignments(assignments), parse_sweeps([]), None, False)
        return StoppingRule.of(selection.experiments[0].longer(longer), 3)

    assert rule(folders) == StoppingRule(Need(inputs_are_alike=False), 108)
    assert rule(folders[:1]) == rule(folders, "time_budget_s=18") == StoppingRule(Runs(10), 18)
    assert rule(folders, longer=3) == StoppingRule(Runs(30), 54)


def test_longer_multiplies_the_samples_where_the_runs_end_them(experiment, cli):
    folder = experiment(arms=["adapter"], quality=False, prompts={"short": ["Hi"]})
    [result] = cli(folder, "--longer=3", "--json").json()["results"]
    assert result["generation_info"]["sampling"]["generations"] == 6
    assert result["run_info"]["longer"] == 3


def test_a_checked_form_has_times_for_the_categories_that_it_sat_out(experiment, step_costs):
    step_costs(lambda arm: 0.5 * (arm == "adapter"))
    folder = experiment(
        time_budget_s=1e-3, category_generation_params={"long": {"max_new_tokens": 8}}
    )
    arms = run_here(folder).generation_info.arms
    merged, long = arms["merged"], arms["merged"].by_category["long"]
    assert (merged.generations, arms["adapter"].generations) == (1, 2)
    assert merged.total_time == pytest.approx(arms["base"].total_time, rel=0.001)
    assert (long.total_time, long.overhead_pct) == (pytest.approx(8, rel=0.01), None)
    assert merged.overhead == merged.by_category["short"].overhead


def test_a_member_that_left_early_makes_up_with_its_own_next_input():
    plan = Plan(StoppingRule(Runs(1), 7), GROUP, {"c": 9})
    inputs = []
    for due in plan:
        is_disturbed = "slow" in due.arms and not plan.is_making_up
        times = {"decode": {arm: [[5 if arm == "slow" else 1]] for arm in due.arms}}
        waits = {"decode": {"slow": {0: 1.0}}} if is_disturbed else {}
        plan.record(Timed(Generation("c", due.input, 1, times, waits=waits)), len(due.arms) * 2)
        if "slow" in due.arms:
            inputs.append(due.input)
    assert plan.is_making_up
    assert inputs == list(range(len(inputs))) != [0]


def test_a_slow_member_of_a_group_spends_only_its_own_budget():
    assert rounds_by_arm(GROUP, {"slow": 5}, StoppingRule(Runs(10), 14)) == [7, 7, 2]


def test_the_time_that_a_group_has_left_counts_the_base_once():
    plan, _ = next(planned(GROUP, {"slow": 5}, StoppingRule(Runs(10), 12)))
    five_quick_rounds_and_a_slow_one = 5 * (1 + 1) + 5
    assert plan.seconds_left() == pytest.approx(five_quick_rounds_and_a_slow_one)


@pytest.mark.parametrize(("overrun", "rounds"), [(0, 2), (35, 3)])
def test_the_first_three_rounds_may_overrun_the_budget(overrun, rounds):
    rule = StoppingRule(Runs(10), 50, overrun_s=overrun)
    assert rounds_by_arm(ALONE[:1], {"base": 30}, rule) == [rounds]


def test_the_time_left_includes_the_overrun():
    rule = StoppingRule(Runs(10), 50, overrun_s=50)
    plan, _ = next(planned(ALONE[:1], {"base": 30}, rule))
    assert plan.seconds_left() == pytest.approx(60)


@pytest.mark.parametrize(
    ("settings", "rounds"), [({}, 1), ({"pairing": "run"}, 3), ({"engine": "llama.cpp"}, 3)]
)
def test_whole_generations_get_the_rounds_that_an_interval_needs(experiment, settings, rounds):
    folder = experiment(arms=["adapter"], time_budget_s=40, num_inference_runs=10, **settings)
    rule = StoppingRule.of(load_one(folder), arms=2)
    assert rounds_by_arm(ALONE[:1], {"base": 30}, rule) == [rounds]


def test_an_arm_that_sat_out_is_timed_against_the_whole_runs_base():
    both = synthetic(np.random.default_rng(0), 1, lambda _, t: 1.1 * t, silent, categories=[2.0])
    slower = {p: {"base": (1.2 * np.array(t["base"])).tolist()} for p, t in both[0].times.items()}
    generations = [*both, *[Generation(both[0].category, 0, 2, slower)] * 3]
    [base], [adapter] = (paired_times(generations, arm).values() for arm in ("base", "adapter"))
    assert base.total_time > 1.1 * both[0].total("base")
    assert adapter.total_time / base.total_time == pytest.approx(1.1)


def test_only_a_budget_that_nobody_chose_is_stretched(experiment):
    default, chosen = load_one(experiment()), load_one(experiment(time_budget_s=60))
    assert [e.with_long_budget().settings.time_budget_s for e in (default, chosen)] == [95, 60]
    assert load_one(experiment(pairing="run")).settings.time_budget_s == 95


@pytest.mark.parametrize(("goal", "left"), [(Runs(10), 100), (Need(True), None)])
def test_a_budget_that_is_only_a_limit_is_not_shown_as_the_time_left(goal, left):
    plan = Plan(StoppingRule(goal, budget_s=100), ALONE, {"a": 1})
    assert plan.seconds_left() == left
