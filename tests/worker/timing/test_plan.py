import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from support import run_here, silent, synthetic

from adapterbench.engines.transformers.passes import timing
from adapterbench.experiment.arms import ArmSpec
from adapterbench.experiment.loading import load_one
from adapterbench.schema.events import Timed
from adapterbench.settings.config import BenchmarkConfig
from adapterbench.stats.overhead import paired_times
from adapterbench.stats.samples import Generation
from adapterbench.worker.timing.goals import Precision, Runs
from adapterbench.worker.timing.plan import Plan, StoppingRule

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
    ("seldom", "budget", "rounds"),
    [(["merged"], 22, [10, 10, 2]), ([], 22, [7, 7, 7]), (["merged"], 30, [10, 10, 10])],
)
def test_an_arm_that_does_the_bases_work_yields_when_time_is_short(seldom, budget, rounds):
    assert rounds_by_arm(ALONE, {}, StoppingRule(Runs(10), budget, seldom=seldom)) == rounds


@pytest.mark.parametrize(("aim", "seldom"), [(None, {"merged"}), (1, set())])
def test_only_such_an_arm_may_yield_and_never_under_an_aim(experiment, monkeypatch, aim, seldom):
    rules = []
    monkeypatch.setattr(
        timing, "time_arms", lambda lineup, requests, rule, report: rules.append(rule)
    )
    run_here(experiment(precision_pct=aim, arms=["adapter", "merged", "control"], quality=False))
    assert [set(rule.seldom) for rule in rules] == [seldom]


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
