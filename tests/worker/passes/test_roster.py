from collections import Counter

import numpy as np
import pytest
from support import silent, synthetic

from adapterbench.experiment import load_one
from adapterbench.experiment.arms import ArmSpec
from adapterbench.experiment.settings import BenchmarkConfig
from adapterbench.stats.compare import compare
from adapterbench.stats.samples import Generation
from adapterbench.worker.passes.roster import Roster
from adapterbench.worker.passes.sampling import SamplingPlan

ALONE = [ArmSpec("base"), ArmSpec("adapter"), ArmSpec("merged", variant_of="adapter")]


def rounds_by_arm(arms, seconds, like_the_base=(), **settings):
    roster, rounds = Roster(arms, like_the_base, BenchmarkConfig(**settings), {"c": 1}), Counter()
    while rounds["base"] < 10 and not roster.is_done:
        due = roster.arms_for("c")
        rounds.update(due)
        roster.record(Generation("c", 0, 1, {"decode": {a: [[seconds.get(a, 1)]] for a in due}}))
    return [rounds[arm.name] for arm in arms]


@pytest.mark.parametrize(
    ("like_the_base", "settings", "merged"),
    [
        (["base", "merged"], {"time_budget_s": 20}, 2),
        (["base"], {"time_budget_s": 20}, 10),
        (["base", "merged"], {"time_budget_s": 30}, 10),
        (["base", "merged"], {"time_budget_s": 20, "precision_pct": 1}, 10),
    ],
)
def test_an_arm_that_does_the_bases_work_yields_when_time_is_short(like_the_base, settings, merged):
    assert rounds_by_arm(ALONE, {}, like_the_base, **settings) == [10, 10, merged]


def test_a_slow_member_of_a_group_spends_only_its_own_budget():
    arms = [ArmSpec("base"), ArmSpec("quick", member="a"), ArmSpec("slow", member="b")]
    assert rounds_by_arm(arms, {"slow": 5}, time_budget_s=14) == [7, 7, 2]


def test_the_time_that_a_group_has_left_counts_the_base_once():
    arms = [ArmSpec("base"), ArmSpec("quick", member="a"), ArmSpec("slow", member="b")]
    roster = Roster(arms, (), BenchmarkConfig(time_budget_s=12), {"c": 1})
    roster.record(Generation("c", 0, 1, {"decode": {"base": [[1]], "quick": [[1]], "slow": [[5]]}}))
    five_quick_rounds_and_a_slow_one = 5 * (1 + 1) + 5
    assert roster.seconds_left() == pytest.approx(five_quick_rounds_and_a_slow_one)


def test_an_arm_that_sat_out_is_timed_against_the_whole_runs_base():
    both = synthetic(np.random.default_rng(0), 1, lambda _, t: 1.1 * t, silent, categories=[2.0])
    slower = {p: {"base": (1.2 * np.array(t["base"])).tolist()} for p, t in both[0].times.items()}
    generations = [*both, *[Generation(both[0].category, 0, 2, slower)] * 3]
    [base], [adapter] = (compare(generations, arm).values() for arm in ("base", "adapter"))
    assert base.total_time > 1.1 * both[0].total("base")
    assert adapter.total_time / base.total_time == pytest.approx(1.1)


@pytest.mark.parametrize(("grace", "rounds"), [(0, 2), (35, 3)])
def test_a_slow_machine_still_gets_three_rounds_unless_a_budget_was_chosen(grace, rounds):
    now = [0]
    settings = BenchmarkConfig(time_budget_s=50)
    for _ in SamplingPlan(settings, {"c": 1}, lambda: now[0], grace_s=grace):
        now[0] += 30
    assert now == [30 * rounds]


def test_only_a_budget_that_nobody_chose_is_stretched(experiment):
    default, chosen = load_one(experiment()), load_one(experiment(time_budget_s=60))
    assert [e.unhurried().settings.time_budget_s for e in (default, chosen)] == [95, 60]
    assert (default.grace_s, chosen.grace_s) == (57, 0)
