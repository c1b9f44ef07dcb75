"""What the system says was disturbed is left out, and nothing else is."""

from dataclasses import replace

import numpy as np
import pytest
from support import result_of, silent, synthetic, with_waits

from adapterbench.experiment.loading import load_one
from adapterbench.schema.events import Measurements, Prompts, Timed
from adapterbench.schema.generation import Prompt
from adapterbench.stats.change import judge
from adapterbench.stats.overhead import overall, paired_times
from adapterbench.stats.samples import Generation
from benchmarks.precision import generations_of

ALIKE = (1.0, 1.01, 1.02)


def plain_sums(generations):
    return 100 * (
        sum(g.total("adapter") for g in generations) / sum(g.total("base") for g in generations) - 1
    )


def stalling(rng, rounds=6, on="adapter", size=200 / 70):
    generations = synthetic(rng, rounds, categories=ALIKE)
    for generation in generations:
        for step in (step for by_arm in generation.times.values() for step in by_arm[on]):
            step[0] += size * (rng.random() < 0.02)
    return generations


def stored_result(experiment, generations):
    measured = Measurements()
    measured.add(Prompts({g.category: [Prompt(prompt_tokens=g.size)] for g in generations}))
    for generation in generations:
        measured.add(Timed(generation))
    return result_of(load_one(experiment(arms=["adapter"])), measured)


@pytest.mark.parametrize("on", ["adapter", "base"])
def test_with_nothing_disturbed_the_figure_is_plain_sums_stalls_and_all(on):
    generations = [
        g for g in stalling(np.random.default_rng(1), 12, on) if g.category == "prefill 1"
    ]
    assert abs(plain_sums(generations)) > 2
    assert overall(generations, "adapter").value == pytest.approx(plain_sums(generations))


@pytest.mark.parametrize("rounds", [3, 6, 10])
def test_the_figure_and_its_interval_hold_a_rare_cost(rounds):
    truth, rngs = 100 * 0.02 * 200 / 70, map(np.random.default_rng, range(100))
    found = [overall(stalling(rng, rounds), "adapter") for rng in rngs]
    assert np.mean([estimate.value for estimate in found]) == pytest.approx(truth, rel=0.15)
    assert sum(low <= truth <= high for low, high in (e.interval() for e in found)) >= 87
    assert sum(judge(estimate.as_change()) == "same" for estimate in found) <= 15


def test_bursts_hurt_far_less_than_in_plain_sums_and_the_interval_holds():
    rngs = map(np.random.default_rng, range(100))
    runs = [
        with_waits(rng, synthetic(rng, 8, lambda _, t: 1.05 * t, categories=ALIKE)) for rng in rngs
    ]
    found = [overall(run, "adapter") for run in runs]
    values = [estimate.value for estimate in found]
    assert np.mean(values) == pytest.approx(5, abs=0.1)
    assert np.std(values) < np.std(list(map(plain_sums, runs))) / 5
    assert sum(low <= 5 <= high for low, high in (e.interval() for e in found)) >= 90


def test_a_stall_counts_although_a_long_slice_is_nearly_always_disturbed():
    errors, planted = [], []
    for rng in map(np.random.default_rng, range(30)):
        calm = stalling(rng, 8, size=30)
        planted.append(overall(calm, "adapter").value)
        errors.append(overall(with_waits(rng, calm, 0, rate=0.1), "adapter").value - planted[-1])
    assert abs(np.mean(errors)) < 0.1 * np.mean(planted)


def test_a_dropped_slice_is_made_up_for_by_its_like():
    """A step has a dear slice and a free one. Half of the free ones are disturbed."""
    times = {"base": [[1.0, 3.0]] * 10, "adapter": [[2.0, 3.0]] * 5 + [[2.0, 4.0]] * 5}
    waits = {"base": {}, "adapter": dict.fromkeys(range(11, 20, 2), 1.0)}
    generation = Generation("c", 0, 1, {"decode": times}, waits={"decode": waits})
    [found] = paired_times([generation], "adapter").values()
    assert (found.total.value, found.total_time) == pytest.approx((25, 50))


def all_disturbed(generations, *arms):
    return [
        replace(
            g,
            waits={
                p: {a: dict.fromkeys(range(len(t[a]) if a in arms else 0), 0.1) for a in t}
                for p, t in g.times.items()
            },
        )
        for g in generations
    ]


def test_waits_that_fall_on_one_arm_are_its_cost_and_a_finding(experiment):
    generations = synthetic(np.random.default_rng(0), 3, lambda _, times: 1.3 * times, silent)
    result = stored_result(experiment, all_disturbed(generations, "adapter"))
    assert result.headline["adapter"].overhead_pct == pytest.approx(30)
    [warning] = result.run_info.warnings
    assert "threads of adapter waited for a core far more often" in warning


def test_samples_that_were_all_disturbed_are_kept_and_give_no_figure(experiment):
    generations = all_disturbed(synthetic(np.random.default_rng(0)), "base", "adapter")
    result = stored_result(experiment, generations)
    assert (result.headline, result.generation_info.sampling.undisturbed) == ({}, 0)
    assert len(generations_of(result)) == len(generations)


def test_the_stored_evidence_gives_the_figure_again(experiment):
    rng = np.random.default_rng(0)
    result = stored_result(experiment, with_waits(rng, synthetic(rng, 8)))
    again = overall(generations_of(result), "adapter")
    assert again.interval() == pytest.approx(result.headline["adapter"].overhead_ci_pct, abs=1e-3)
    assert 0.6 < result.generation_info.sampling.undisturbed < 0.95
