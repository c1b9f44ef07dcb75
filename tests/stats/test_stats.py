from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter
from support import silent, slow, synthetic, white

from adapterbench.commands.calibrate.analysis import SHAPES, check_recovery, spread_cost
from adapterbench.experiment.arms import ArmSpec
from adapterbench.schema.events import Timed
from adapterbench.stats.change import Change, judge
from adapterbench.stats.estimate import Estimate
from adapterbench.stats.overhead import jackknife, overall, paired_times
from adapterbench.stats.samples import Generation
from adapterbench.worker.timing.goals import Precision
from adapterbench.worker.timing.plan import Plan
from adapterbench.worker.timing.rule import StoppingRule

seeds = st.integers(0, 2**32 - 1)


def drift(rng, count):
    return white(rng, count) * np.linspace(1, 1.8, count)[:, None]


def bursts(rng, count):
    busy = np.convolve(rng.random(count) < 0.02, np.ones(8), "same") > 0
    return white(rng, count) * np.where(busy[:, None], rng.uniform(1.5, 5, (count, 2)), 1)


def heavy_tails(rng, count):
    return white(rng, count) * (1 + 0.03 * rng.pareto(1.5, (count, 2)))


def correlated(rng, count):
    return np.exp(lfilter([0.02], [1, -0.9], rng.normal(size=(count, 2)), axis=0))


def add(places):
    """A tenth of the total time, spread over these steps."""

    def cost(index, times):
        times[places] += 0.1 * times.sum() / len(times[places])
        return times

    return cost


COSTS = {
    "none": None,
    "every token": add(slice(None)),
    "prefill": add(slice(1)),
    "eighth": add(slice(7, None, 8)),
}


def trials(count, **options):
    rngs = map(np.random.default_rng, range(count))
    return [overall(synthetic(rng, **options), "adapter") for rng in rngs]


def coverage(estimates, truth):
    return np.mean([e.interval()[0] <= truth <= e.interval()[1] for e in estimates])


@pytest.mark.parametrize("noise", [white, bursts, slow(drift), slow(heavy_tails), slow(correlated)])
@pytest.mark.parametrize("cost", COSTS)
def test_bias_and_coverage(noise, cost):
    estimates, truth = trials(120, noise=noise, cost=COSTS[cost]), 0 if cost == "none" else 10
    values = [estimate.value for estimate in estimates]
    # With no evidence nothing is dropped, and the mean of 120 runs has a noise of its own.
    assert np.mean(values) == pytest.approx(truth, abs=max(0.4, 3 * np.std(values) / 120**0.5))
    assert coverage(estimates, truth) >= 0.9
    # Coverage must not be bought with width.
    assert np.median([np.ptp(estimate.interval()) / 2 for estimate in estimates]) < 4 * np.std(
        values
    )


def test_a_periodic_cost_at_changing_steps_is_not_trimmed():
    def every_seventh_call(index, times):
        times[1:] += 0.7 * ((15 * index + np.arange(15)) % 7 == 0)
        return times

    estimates = trials(30, cost=every_seventh_call, categories=(2.0, 3.0))
    truth = np.mean([150 / 17, 150 / 18])
    assert np.mean([estimate.value for estimate in estimates]) == pytest.approx(truth, abs=0.3)


@pytest.mark.parametrize("rounds", [1, 2, 3])
def test_few_generations_give_intervals_that_hold(rounds):
    assert coverage(trials(200, rounds=rounds), 0) >= 0.92


@pytest.mark.parametrize("noise", [white, bursts, heavy_tails, correlated])
def test_three_rounds_of_fine_slices_give_intervals_that_hold(noise):
    estimates = trials(150, noise=noise, rounds=3, categories=(1.0, 1.0, 1.0), steps=100)
    assert coverage(estimates, 0) >= 0.92


def test_the_interval_holds_where_one_slice_takes_nearly_all_the_time():
    rng, held = np.random.default_rng(0), 0
    for _ in range(200):
        times = {
            phase: {arm: [list(slices * white(rng, 29)[:, 0])] for arm in ("base", "adapter")}
            for phase, slices in (("prefill", [1] * 28 + [300]), ("decode", [1] * 29))
        }
        low, high = overall([Generation("a", 0, 3, times)], "adapter").interval()
        held += low < 0 < high
    assert held >= 180


def test_a_phase_of_one_slice_is_as_noisy_as_one_slice_of_another():
    generations = synthetic(np.random.default_rng(0), rounds=1, categories=(2.0,), steps=10)
    [paired] = paired_times(generations, "adapter").values()
    assert paired.phases["prefill"].variance == pytest.approx(9 * paired.phases["decode"].variance)


def test_there_is_no_interval_without_scatter_to_judge_by():
    rng = np.random.default_rng(0)
    assert overall(synthetic(rng, rounds=1, steps=1), "adapter").interval() is None
    unpaired = [replace(g, lockstep=False) for g in synthetic(rng, rounds=1)]
    assert overall(unpaired, "adapter").interval() is None


def test_long_prompts_count_in_full_beside_short_ones():
    generations = synthetic(np.random.default_rng(0), noise=silent, cost=COSTS["prefill"])
    mixed = [replace(g, category="mixed", prompt=g.size) for g in generations]
    assert paired_times(mixed, "base")["mixed"].times == pytest.approx(
        {"prefill": 11, "decode": 15}
    )
    assert overall(mixed, "adapter").value == pytest.approx(10)


@given(seeds, st.floats(0.5, 15))
def test_scaling_an_arm_scales_its_estimate(seed, factor):
    same, scaled = (
        overall(synthetic(np.random.default_rng(seed), 4, cost, bursts), "adapter").value
        for cost in (None, lambda index, times: times * factor)
    )
    assert 100 + scaled == pytest.approx((100 + same) * factor)


@given(seeds, st.integers(1, 5), st.integers(1, 5))
def test_the_overhead_agrees_with_the_two_times(seed, rounds, steps):
    generations = synthetic(np.random.default_rng(seed), rounds, noise=heavy_tails, steps=steps)
    base = paired_times(generations, "base")
    for category, arm in paired_times(generations, "adapter").items():
        assert arm.total_time / base[category].total_time == pytest.approx(
            1 + arm.total.value / 100
        )


@pytest.mark.parametrize(
    ("value", "variance", "verdict"),
    [
        (5, 1, "slower"),
        (-5, 1, "faster"),
        (0.5, 0.001, "same"),
        (1, 1, "unsure"),
        (5, None, "unsure"),
    ],
)
def test_verdict(value, variance, verdict):
    assert judge(Estimate(value, variance, 20).as_change()) == verdict


@pytest.mark.slow
@pytest.mark.parametrize("aim", [1.0, 2.0])
def test_sampling_to_an_aim_keeps_coverage(aim):
    estimates, by_precision = [], 0
    for seed in range(150):
        supply = iter(
            synthetic(np.random.default_rng(seed), rounds=250, categories=(20.0,), steps=4)
        )
        taken = []
        arms = [ArmSpec("base"), ArmSpec("adapter")]
        plan = Plan(StoppingRule(Precision(aim), 240), arms, {"prefill 20": 1})
        for _ in plan:
            taken.append(next(supply))
            plan.record(Timed(taken[-1]), 1)
        estimates.append(overall(taken, "adapter"))
        reason = plan.stopped_by()[None]
        by_precision += reason == "precision_pct"
        assert reason == "time_budget_s" or estimates[-1].half_width() <= aim
    assert by_precision >= 140
    assert coverage(estimates, 0) >= 0.92


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("steps", [1, 7, 16, 20])
def test_a_planted_cost_adds_up_to_its_size(shape, steps):
    costs = spread_cost(shape, 3.0, steps)
    assert sum(costs.values()) == pytest.approx(3.0)
    assert set(costs) <= set(range(steps))


@pytest.mark.parametrize(
    ("claimed", "real", "passed"),
    [(True, True, True), (False, False, True), (True, False, False), (False, True, False)],
)
def test_calibration_fails_on_a_missed_cost_and_on_a_false_one(claimed, real, passed):
    cost = COSTS["prefill"] if real else None
    generations = synthetic(np.random.default_rng(0), cost=cost, categories=(5.0,))
    [check], _ = check_recovery(
        generations, {"adapter": {"prefill 5": {0: 2.0}}} if claimed else {}
    )
    assert check.passed is passed
    assert check.planted_pct == pytest.approx(10 * claimed, abs=0.2)


def test_the_smallest_detectable_effect_is_detected_four_times_in_five():
    rngs = map(np.random.default_rng, range(20))
    smallest = np.mean([check_recovery(synthetic(rng), {})[1] for rng in rngs])
    estimates = trials(150, cost=lambda index, times: times * (1 + smallest / 100))
    assert 0.7 < np.mean([estimate.interval()[0] > 0 for estimate in estimates]) < 0.92


def test_the_jackknife_of_a_mean_is_its_standard_error():
    values = np.array([1.0, 4.0, 10.0])
    moves = jackknife(lambda kept: values[kept].mean(), 3)
    assert moves @ moves == pytest.approx(values.var(ddof=1) / 3)


@pytest.mark.parametrize(
    ("interval", "verdict"),
    [
        (None, "same"),
        ((-9, 9), "same"),
        ((0.5, 4), "same"),
        ((1.5, 4), "slower"),
        ((-4, -2), "faster"),
    ],
)
def test_equal_work_settles_all_but_a_clear_difference(interval, verdict):
    assert judge(Change(2, interval), equal_work=True) == verdict
