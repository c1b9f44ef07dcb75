import itertools

import numpy as np
import pytest
import torch

from adapterbench.stats.estimate import Estimate, measured_allowance


@pytest.mark.parametrize(("bias", "code"), [(0, 0), (0.03, 1)])
def test_it_passes_a_fair_machine_and_fails_one_with_a_false_cost(
    experiment, cli, suite, step_costs, bias, code
):
    step_costs(lambda arm: bias * (arm == "control"))
    run = cli("calibrate", experiment(), "--json")
    checks = run.json()["checks"]
    assert (run.code, [check["passed"] for check in checks]) == (code, [not bias] + [True] * 6)
    planted = [check["planted_pct"] for check in checks]
    assert planted == pytest.approx([0, 2, 2, 2, 10, 10, 10], abs=0.01)
    assert [check["overhead_pct"] for check in checks[1:]] == pytest.approx(planted[1:], abs=0.05)
    assert ("Do not trust" in run.json()["advice"][0]) is bool(bias)
    assert not list(suite.glob("*results"))


@pytest.mark.parametrize(
    ("bias", "start", "control"),
    [(0, "Passed. If an adapter", "ok"), (0.03, "Failed", "false cost")],
)
def test_the_screen_opens_with_its_verdict(experiment, cli, step_costs, bias, start, control):
    step_costs(lambda arm: bias * (arm == "control"))
    lines = cli("calibrate", experiment(prompts={"a": ["Hi"]})).out.splitlines()
    first_row = next(place for place, line in enumerate(lines) if "Recovered" in line) + 1
    assert (lines[2][: len(start)], lines[first_row].endswith(control)) == (start, True)


def test_without_an_interval_it_cannot_tell(experiment, cli):
    run = cli("calibrate", experiment(num_inference_runs=1, pairing="run"))
    assert (run.code, "Cannot tell" in run.out, "Passed" in run.out) == (1, True, False)


def test_later_runs_use_the_scatter_between_fresh_runs(experiment, cli, step_costs):
    folder, wobble = (
        experiment(prompts={"a": ["Hi"]}, quality=False),
        itertools.cycle([0.2, 0.3, 0.4]),
    )

    def adapter_of(run):
        info = run.json()["results"][0]["generation_info"]
        return info["arms"]["adapter"], info["sampling"]["between_runs"]

    step_costs(lambda arm: 0.3 * (arm == "adapter"))
    before, assumed = adapter_of(cli(folder, "--json"))
    step_costs(lambda arm: next(wobble) if arm == "adapter" else 0)
    measured = cli("calibrate", folder, "--processes", "3", "--json").json()["between_runs"]
    assert (assumed["processes"], measured["processes"], measured["share"] > 1 / 3) == (
        None,
        3,
        True,
    )
    step_costs(lambda arm: 0.3 * (arm == "adapter"))
    after, used = adapter_of(cli(folder, "--json"))
    assert (used, before["verdict"], after["verdict"]) == (measured, "slower", "unsure")
    assert after["interval_parts"]["between_sd"] == pytest.approx(30 * used["share"], rel=0.01)
    assert "measured over 3 runs" in cli(folder, "-v").said
    assert adapter_of(cli(folder, "--json", "--set", "num_threads=2"))[1] == assumed
    torch.set_num_threads(1)


def test_the_measured_scatter_is_rarely_too_small():
    rng, found = np.random.default_rng(0), []
    for _ in range(300):
        controls, adapters = (
            [Estimate(rng.normal(pct, np.hypot(between, 0.2)), 0.04, 10) for _ in range(6)]
            for pct, between in ((0, 0.5), (60, np.hypot(0.5, 3)))
        )
        found.append(measured_allowance(controls, adapters)[:2])
    enough = np.mean(np.array(found) >= [0.5, 0.05], axis=0)
    assert all(0.7 < share < 0.9 for share in enough)


def test_scatter_that_the_runs_own_noise_explains_is_not_added_to_it():
    def allowance(variance):
        controls = [Estimate(pct, variance, 10) for pct in (-1, 1, -1, 1)]
        return measured_allowance(controls, [Estimate(60, 1, 10)] * 4).points

    # At its upper 80% limit, the variance of these four is 4 / 1.649.
    assert allowance(variance=1) == pytest.approx((4 / 1.649 - 1) ** 0.5, abs=0.001)
    assert allowance(variance=4) == 0.05
