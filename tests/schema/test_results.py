import json
import re
import socket
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, holds, result_of, run_here, screen_of, silent, synthetic, white

from adapterbench import InputError, load
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.loading import load_one
from adapterbench.jsonfile import encode
from adapterbench.schema.events import Measurements, Stopped, Timed
from adapterbench.schema.generation import Prompt
from adapterbench.stats.overhead import overall
from benchmarks.precision import generations_of

FIXTURES = ROOT / "tests" / "fixtures"
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=12,
)


@given(st.dictionaries(st.text(), values, max_size=4))
def test_encoding_loses_nothing(document):
    assert json.loads(encode(document)) == document


@pytest.mark.parametrize(
    "file",
    [*sorted(FIXTURES.glob("*/result*.json")), *sorted(ROOT.glob("results/*.json"))],
    ids=lambda file: f"{file.parent.name}/{file.name}",
)
def test_stored_results_open_whole(file):
    result = load(file)
    assert holds(result.to_dict(), json.loads(file.read_text()))
    assert "Base:" in screen_of(result, "stored")


@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("*/experiments/*/*")), ids=lambda f: f.name)
def test_stored_experiments_open_whole(folder):
    given = json.loads((folder / "benchmark_params.json").read_text())
    assert holds(load_one(folder).settings.to_dict(), given)


def test_an_unversioned_result_opens_and_keeps_unknown_keys(suite):
    old = {
        "run_info": {"status": "success", "hardware": {"cuda_version": "N/A"}, "extra": [1]},
        "generation_info": {"overall": {"inference_overhead_pct": 12.5}},
    }
    (suite / "old.json").write_text(json.dumps(old))
    result = load(suite / "old.json")
    assert holds(result.to_dict(), old)
    assert result.run_info.experiment_name == "old"
    assert "+12.5%, with no interval" in screen_of(result, "old")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"run_info": {', "not valid JSON"),
        ("[]", "not a result"),
        ('{"schema_version": 2, "run_info": {}}', "Upgrade"),
        ('{"schema_version": 1, "run_info": {"status": "fine"}}', "run_info.status"),
    ],
)
def test_a_damaged_result_is_named(suite, text, message):
    (suite / "bad.json").write_text(text)
    with pytest.raises(InputError, match=f"bad.json: .*{message}"):
        load("bad.json")


def test_a_result_reads_well_and_can_be_analysed_again(experiment, suite, tiny_model):
    (suite / "model").symlink_to(tiny_model)
    path = run_here(experiment(model=suite / "model")).save()
    text, result = path.read_text(), load(path)
    assert list(json.loads(text))[:2] == ["schema_version", "headline"]
    assert not re.search(r"^\s*-?[\d.]+,?$", text, re.MULTILINE)
    assert not re.search(r"\.\d{10}", text)
    assert str(suite) not in text
    assert f'"{socket.gethostname()}"' not in text
    assert result.meta_info.model_id == "./model"
    again = overall(generations_of(result), "adapter")
    assert again.value == pytest.approx(result.headline["adapter"].overhead_pct, abs=1e-3)
    assert again.interval() == pytest.approx(result.headline["adapter"].overhead_ci_pct, abs=1e-3)
    assert result.generation_info.memory.peak_accelerator_memory_mb is None
    assert [log.stage for log in result.generation_info.memory.memory_logs] == [
        *("start", "base_model_loaded", "peft_model_loaded"),
        *("base_generation", "adapter_generation", "merged_generation", "benchmark_complete"),
    ]


def test_the_fingerprint_follows_what_was_measured(experiment):
    def fingerprint(**options):
        return result_of(load_one(experiment(**options)), Measurements()).run_info.fingerprint

    others = [{"seed": 1}, {"prompts": {"a": ["b"]}}, {"adapter": {"peft_type": "IA3"}}]
    assert fingerprint() == fingerprint()
    assert len({fingerprint(**options) for options in [{}, *others]}) == 4


@pytest.fixture
def from_samples(experiment):
    def build(cost=None, noise=silent, prompts=1, stopped_by=None, in_a_suite=False, **params):
        generations = synthetic(np.random.default_rng(0), 12, cost, noise)
        measured = Measurements(
            events=[Stopped(stopped_by)],
            prompts={g.category: [Prompt(prompt_tokens=g.size)] * prompts for g in generations},
        )
        for generation in generations:
            measured.add(Timed(generation))
        loaded = load_one(experiment(arms=["adapter"], **params))
        return result_of(replace(loaded, is_in_a_suite=in_a_suite), measured)

    return build


def test_figures_from_known_times(from_samples):
    info = from_samples(lambda index, times: times + np.eye(16)[0] * 3.4).generation_info
    metrics = info.by_category["prefill 2"].metrics
    assert (metrics.base_inference_time, metrics.inference_time) == (17, 20.4)
    assert (metrics.inference_overhead_pct, metrics.time_per_token) == (20, 20.4 / 16)
    assert info.overall.inference_overhead_pct == pytest.approx((20 + 340 / 35) / 2, abs=1e-3)
    arm = info.arms["adapter"].by_category["prefill 2"]
    assert (arm.time_to_first_token, arm.time_per_output_token) == (5.4, 1)
    assert arm.tokens_per_second == pytest.approx(16 / 20.4, rel=1e-5)
    assert (arm.prefill.overhead_pct, arm.prefill.verdict) == (170, "slower")
    assert (arm.decode.overhead_pct, arm.decode.verdict) == (0, "same")
    assert arm.time_per_output_token_percentiles.p99 == 1


def slowing(rng, count):
    return white(rng, count) * np.linspace(1, 2, count)[:, None]


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"noise": white}, None),
        ({"noise": slowing}, "step time drifted"),
        ({"cost": lambda i, t: t * (1.1 if i >= 12 else 1)}, "drifted from +0.0% to +10.0%"),
        ({"cost": lambda i, t: t * (2 if i < 2 else 1)}, "Raise warmup_runs"),
        ({"noise": white, "precision_pct": 0.35}, "Raise time_budget_s"),
        ({"precision_pct": 0.1}, "aim above that"),
        ({"prompts": 3}, "after 2 of 6 prompts"),
        ({"stopped_by": "time_budget_s", "num_inference_runs": 10}, None),
        ({"stopped_by": "time_budget_s", "num_inference_runs": 50}, "after 12.0 of the 50 runs"),
    ],
)
def test_warnings(from_samples, options, warning):
    result = from_samples(**options)
    assert [warning in text for text in result.run_info.warnings] == [True] * bool(warning)
    if "precision_pct" in options:
        assert result.generation_info.sampling.precision_reached is False


@pytest.mark.parametrize("limit", ["time_budget_s", "num_inference_runs"])
def test_a_run_without_an_interval_names_the_limit_that_ended_it(experiment, limit):
    [generation] = synthetic(np.random.default_rng(0), rounds=1, categories=[2.0])
    measured = Measurements(
        events=[Stopped(limit)], prompts={generation.category: [Prompt(prompt_tokens=2)]}
    )
    measured.add(Timed(replace(generation, lockstep=False)))
    result = result_of(load_one(experiment(arms=["adapter"])), measured)
    warning = f"Too few samples for an interval on adapter. Raise {limit}."
    assert warning in result.run_info.warnings


@pytest.mark.parametrize(
    ("stopped_by", "advice"), [("time_budget_s", "--longer 12"), ("need", "--force")]
)
def test_a_suite_says_when_an_interval_is_too_wide_to_rank(
    from_samples, monkeypatch, stopped_by, advice
):
    monkeypatch.setattr(Experiment, "was_given", lambda self, key: False)

    def warnings(spread):
        def cost(index, times):
            return times * (1 + spread * (-1) ** (index // 2))

        result = from_samples(cost, stopped_by=stopped_by, in_a_suite=True)
        return [text for text in result.run_info.warnings if "wider than 2 points" in text]

    assert warnings(spread=0.001) == []
    [warning] = warnings(spread=0.2)
    assert advice in warning
