"""A cost that comes back rarely, and at no fixed place, looks like noise to the estimate."""

import numpy as np
import pytest
from support import result_of, silent, synthetic

from adapterbench.comparison.figures import estimate_of
from adapterbench.experiment.loading import load_one
from adapterbench.schema.generation import Prompt
from adapterbench.schema.messages import Measurements, Prompts, Timed
from adapterbench.stats.compare import overall
from adapterbench.stats.estimate import Estimate, difference

# 200 ms on 2% of steps of 70 ms.
STALL, TRUTH = 200 / 70, 100 * 0.02 * 200 / 70


def stalling(rng, rounds=6, on="adapter"):
    generations = synthetic(rng, rounds, categories=(1.0, 1.01, 1.02))
    for generation in generations:
        for step in (step for by_arm in generation.times.values() for step in by_arm[on]):
            step[0] += STALL * (rng.random() < 0.02)
    return generations


@pytest.mark.parametrize("rounds", [3, 6, 10])
def test_the_interval_holds_a_rare_cost(rounds):
    found = [
        overall(stalling(np.random.default_rng(seed), rounds), "adapter") for seed in range(100)
    ]
    assert sum(low <= TRUTH <= high for low, high in (e.interval() for e in found)) >= 87
    assert sum(estimate.verdict() == "same" for estimate in found) <= 15


def test_stalls_of_the_reference_widen_the_other_side():
    estimate = overall(stalling(np.random.default_rng(1), on="base"), "adapter")
    low, high = estimate.interval()
    assert low < -3 and high == pytest.approx(estimate.value + estimate.half_width())


def test_even_noise_widens_nothing():
    for seed in range(40):
        estimate = overall(synthetic(np.random.default_rng(seed)), "adapter")
        assert np.ptp(estimate.interval()) == pytest.approx(2 * estimate.half_width())


def stored_result(experiment, generations):
    measured = Measurements()
    measured.add(Prompts({g.category: [Prompt(prompt_tokens=g.size)] for g in generations}))
    for generation in generations:
        measured.add(Timed(generation))
    return result_of(load_one(experiment(arms=["adapter"])), measured)


def test_the_result_says_so_and_a_difference_keeps_it(experiment):
    result = stored_result(experiment, stalling(np.random.default_rng(1)))
    assert "adapter stalled now and then where the base did not" in result.run_info.warnings[0]
    stored = estimate_of(result, "adapter")
    assert stored.interval() == pytest.approx(result.headline["adapter"].overhead_ci_pct, abs=0.01)
    assert difference(Estimate(0.0, 0.01, 10), stored).interval()[1] > TRUTH


def test_a_stall_that_stays_within_the_plain_interval_gets_no_warning(experiment):
    generations = synthetic(np.random.default_rng(0), 3, noise=silent, categories=(1.0, 1.01, 1.02))
    for generation in generations[:2]:
        generation.times["decode"]["adapter"][3][0] += 0.15
    result = stored_result(experiment, generations)
    assert estimate_of(result, "adapter").reach[1] > 0.4
    assert not any("stalled" in warning for warning in result.run_info.warnings)
