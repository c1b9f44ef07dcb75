import gzip
import json
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, as_study, events_of, git, ignore, result_of, run_here, screen_of, tick_in

import adapterbench
from adapterbench.commands.explain.attribution import Attribution, by_layer, by_type
from adapterbench.commands.explain.counting import count_work
from adapterbench.commands.explain.events import (
    ATTRIBUTION,
    Counted,
    InstrumentedModules,
    ModuleTimes,
    Profiled,
)
from adapterbench.commands.explain.instrumentation import choose_modules
from adapterbench.commands.explain.passes import time_modules
from adapterbench.engines.transformers.passes.bench import set_up
from adapterbench.engines.transformers.passes.timing import time_in_lockstep
from adapterbench.experiment.loading import load_one
from adapterbench.result import BenchmarkResult
from adapterbench.schema.events import Measurements, Prompts, Timed
from adapterbench.schema.generation import Prompt
from adapterbench.schema.sections import Hardware
from adapterbench.stats.samples import Generation
from adapterbench.worker.timing.in_process import InProcess
from adapterbench.worker.timing.lockstep import Scheduler
from benchmarks.small_model import DORA, LORA, PREFIX

ACTIVE = {"init_lora_weights": False}
# Inputs and outputs of q_proj and v_proj, in each of two layers.
SHAPES = [(64, 64), (64, 32)] * 2


def attributed(folder, plant, sites=None):
    """On a clock that moves only where `plant(bench, tick)` makes it."""
    study, measured = as_study(folder, "explain"), Measurements()
    with set_up(study, measured.add) as bench:
        clock, tick = tick_in()
        for arm in bench.arms:
            for name, module in arm.model.named_modules():
                if name.endswith(("q_proj", "v_proj", "mlp", "lm_head")):
                    tick(module, 1)
        plant(dict(bench.subject.model.get_base_model().named_modules()), tick)
        bench = replace(
            bench, scheduler=Scheduler("step", random.Random(0)), timer=InProcess(clock=clock)
        )
        time_in_lockstep(bench, measured.add)
        measured.add(sites := sites or choose_modules(bench))
        time_modules(replace(bench, arms=bench.arms[:2]), sites.names, measured.add)
    return result_of(study, measured).explanation


def test_a_planted_cost_goes_to_its_type_and_layer_and_the_rest_is_unattributed(experiment):
    def plant(modules, tick):
        tick(modules["model.layers.0.self_attn.v_proj"], 0.7)
        tick(modules["model.layers.1.self_attn.v_proj"], 1.4)
        tick(modules["model.norm"], 0.35)

    found = attributed(experiment(), plant)
    # A step of the base takes 7.
    for split in (found.total, found.phases["prefill"], found.phases["decode"]):
        assert split.overhead_pct == pytest.approx(35, abs=0.01)
        assert split.by_module_type["v_proj"].overhead_pct == pytest.approx(30, abs=0.01)
        assert split.by_module_type["v_proj"].modules == 2
        assert "q_proj" not in split.by_module_type or (
            split.by_module_type["q_proj"].overhead_pct == pytest.approx(0, abs=0.01)
        )
        layers = {name: part.overhead_pct for name, part in split.by_layer.items()}
        assert layers == pytest.approx({"model.layers.0": 10, "model.layers.1": 20}, abs=0.01)
        assert split.unattributed.overhead_pct == pytest.approx(5, abs=0.01)
        assert split.unattributed.share == pytest.approx(1 / 7, abs=0.001)


def test_the_module_timer_stands_still_while_the_other_arm_runs(experiment, monkeypatch):
    from adapterbench.engines.transformers.tasks import generating
    from adapterbench.engines.transformers.tasks.steps import SplitPoints

    monkeypatch.setattr(generating, "plan_splits", lambda *_: SplitPoints("model.layers", ("0",)))
    found = attributed(
        experiment(),
        lambda modules, tick: tick(modules["model.layers.1.mlp"], 0.7),
        InstrumentedModules(["model"], adapted=True),
    )
    assert found.total.attributed.overhead_pct == pytest.approx(10, abs=0.01)


@given(st.integers(0, 2**32 - 1), st.integers(1, 6), st.integers(1, 5))
def test_parts_add_up_and_survive_a_burst(seed, modules, steps):
    rng = np.random.default_rng(seed)
    costs, whole, inside = rng.uniform(0.05, 0.2, modules), [], []
    for run in range(8):
        base, arm = (own * rng.lognormal(0, 0.005, (steps, modules)) for own in (1, 1 + costs))
        lost = {0: 29.0} if run == 3 else {}
        arm[0, 0] += lost.get(0, 0)
        times = {"decode": {"base": base.tolist(), "adapter": arm.tolist()}}
        waits = {"decode": {"base": {}, "adapter": lost}}
        inside.append(Generation("short", 0, 1, times, waits=waits))
        whole.append(inside[-1])
    found = Attribution(whole, inside, ["decode"], "adapter")
    parts = [found.part([index]).value for index in range(modules)]
    assert sum(parts) == pytest.approx(found.part(range(modules)).value)
    assert parts == pytest.approx(100 * costs / modules, rel=0.2)
    assert Attribution(whole, inside, ["prefill"], "adapter").part([0]) is None


def test_modules_are_grouped_by_their_names():
    names = [
        *(
            f"encoder.layer.{n}.{end}"
            for n in (0, 11)
            for end in ("attention.dense", "output.dense")
        ),
        "encoder.layer.0.attention.query",
        "down.1.attentions.0.attn1.to_out.0",
        "lm_head",
    ]
    assert by_type(names) == {
        "attention.dense": [0, 2],
        "output.dense": [1, 3],
        "query": [4],
        "to_out.0": [5],
        "lm_head": [6],
    }
    layers = {"encoder.layer.0": [0, 1, 4], "encoder.layer.11": [2, 3], "down.1": [5]}
    assert by_layer(names) == layers | {"lm_head": [6]}


@pytest.mark.parametrize(("rank", "batch"), [(8, 1), (3, 2)])
def test_the_extra_work_of_lora_equals_the_closed_form(experiment, rank, batch):
    prompts = {"short": ["Hi there"], "long": ["Go on. " * 9]}
    folder = experiment(LORA | {"r": rank}, prompts=prompts, batch_size=batch)
    found = run_here(folder, "explain").explanation
    for phase in found.phases.values():
        assert phase.extra_per_unit.flops == sum(2 * rank * (i + o) for i, o in SHAPES)
        assert phase.extra_per_step.rebuilt_bytes == phase.extra_per_step.casts == 0
        assert phase.largest_rebuilt is None
        assert phase.operators["linear"].calls == 2 * len(SHAPES)
        assert phase.extra_per_step.operator_calls == sum(o.calls for o in phase.operators.values())
    # Two products, a scaling and a sum, each with what it reads and what it writes.
    moved = sum(rank * (i + o) + batch * (i + 2 * rank + 6 * o) for i, o in SHAPES)
    assert found.phases["decode"].extra_per_step.bytes == 4 * moved


def test_dora_rebuilds_its_weights_in_every_step_and_caching_them_is_tried(experiment):
    from peft.tuners.lora import dora

    result = run_here(experiment(DORA | ACTIVE), "explain")
    decode, remedies = result.explanation.phases["decode"], result.explanation.remedies
    # It sends an identity matrix through both factors.
    assert decode.extra_per_step.rebuilt_flops == sum(2 * i * 8 * (i + o) for i, o in SHAPES)
    assert decode.extra_per_step.flops - decode.extra_per_step.rebuilt_flops == 2 * 8 * 448
    assert decode.largest_rebuilt == [64, 64]
    assert {name for name, own in remedies.items() if not own.skipped} == {"merged", "dora_cached"}
    assert remedies["dora_cached"].output.unchanged and remedies["merged"].output.unchanged
    assert not result.generation_info.quality["adapter"].unchanged
    assert not dora.ENABLE_DORA_CACHING


def test_the_cached_arm_alone_skips_the_rebuilding(experiment):
    with set_up(as_study(experiment(DORA), "explain"), ignore) as bench:
        (cached,) = (arm for arm in bench.arms if arm.name == "dora_cached")
        bench.workload.predict(cached.model, torch.tensor([1, 2]))
        for arm, rebuilds in ((cached, False), (bench.arms[1], True)):
            events = []
            pair = replace(bench, arms=[bench.arms[0], arm])
            count_work(pair, choose_modules(bench).names, events.append)
            flops = {bool(e.extra.get("rebuilt_flops")) for e in events if isinstance(e, Counted)}
            assert flops == {rebuilds}


def test_casts_are_counted_and_the_base_dtype_is_tried(experiment):
    result = run_here(experiment(LORA | ACTIVE, dtype="bfloat16"), "explain")
    casts = result.explanation.phases["decode"].casts
    assert casts == {"bfloat16 to float32": 4, "float32 to bfloat16": 4}
    remedy, arms = result.explanation.remedies["base_dtype"], result.generation_info.arms
    assert remedy.gain_ci_pct[0] < remedy.gain_pct < remedy.gain_ci_pct[1]
    assert remedy.output.max_logit_difference > 0
    extra = {
        name: arms[name].size_bytes - arms["base"].size_bytes for name in ("adapter", "base_dtype")
    }
    assert extra["adapter"] == 2 * extra["base_dtype"]


def test_a_remedy_s_gain_is_against_the_adapter(experiment):
    found = attributed(experiment(), lambda modules, tick: tick(modules["model.norm"], 7))
    # The merged arm was made before the cost was planted.
    assert found.total.overhead_pct == pytest.approx(100, abs=0.01)
    merged = found.remedies["merged"]
    assert (merged.gain_pct, merged.verdict) == (pytest.approx(50, abs=0.01), "faster")
    assert merged.left.overhead_pct == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize("verdict", ["faster", "slower", "same", "unsure"])
def test_only_a_measured_gain_is_advised(verdict):
    result = adapterbench.load(ROOT / "tests" / "fixtures" / "v1" / "result-explain.json")
    result.explanation.remedies["merged"].verdict = verdict
    assert ("merge_and_unload" in screen_of(result)) is (verdict == "faster")


@pytest.mark.slow
def test_compiling_is_a_remedy_on_request_and_the_others_stay_eager(experiment, monkeypatch):
    from functools import partial

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    folder = experiment(LORA | ACTIVE, prompts={"short": ["Hi there"]}, torch_compile=True)
    result = run_here(folder, "explain")
    assert [name for name, arm in result.generation_info.arms.items() if arm.compile] == [
        "compiled"
    ]
    remedy = result.explanation.remedies["compiled"]
    assert remedy.gain_ci_pct and remedy.output.unchanged
    assert result.explanation.total.attributed.modules == 4


def test_virtual_tokens_are_traced_to_the_base_s_own_modules(experiment):
    result = run_here(experiment(PREFIX), "explain")
    found = result.explanation
    assert found.modules == "base"
    assert {"self_attn", "mlp", "lm_head"} <= found.total.by_module_type.keys()
    # Attention reads 20 more keys and values, 64 wide, in two layers.
    assert found.phases["decode"].extra_per_unit.flops == 2 * 2 * 2 * 20 * 64
    assert "merged: not tried: PREFIX_TUNING has no weight update" in screen_of(result)


@pytest.mark.parametrize(
    ("device", "adapted", "large", "calling", "bound"),
    [
        ("cpu", True, 0.1, 1, "dispatch"),
        ("cpu", True, 0.9, 0, "arithmetic"),
        ("cpu", True, 0.5, 0, "both"),
        ("cpu", False, 9, 0.9, "dispatch"),
        ("cpu", False, -9, 0.1, "arithmetic"),
        ("mps", True, 0.1, 1, None),
    ],
)
def test_the_bound_follows_the_time_on_large_tensors(
    experiment, device, adapted, large, calling, bound
):
    measured = Measurements()
    measured.add(Hardware(device=device))
    generation = Generation("short", 0, 1, {"prefill": {"base": [[10.0]], "adapter": [[11.0]]}})
    inside = {
        arm: {"prefill": ModuleTimes(steps, [[0]])}
        for arm, steps in generation.times["prefill"].items()
    }
    events = [
        InstrumentedModules(["a"], adapted),
        *[Timed(generation), Timed(generation, inside, ATTRIBUTION)] * 3,
    ]
    events += [Counted("short", "prefill", 1, {}, {}, {}, None)]
    for event in [*events, Profiled("short", "prefill", 1, {}, large, calling)]:
        measured.add(event)
    study = as_study(experiment(), "explain")
    study = replace(study, study_arms=study.arms[:2])
    measured.add(Prompts({"short": [Prompt()]}))
    assert result_of(study, measured).explanation.phases["prefill"].bound == bound


def test_only_large_tensors_count_as_arithmetic():
    from torch.profiler import profile

    from adapterbench.commands.explain.profiling import _on_large_tensors

    small, large = torch.ones(8, 8), torch.ones(256, 256)
    with profile(record_shapes=True) as profiler:
        small @ small, large.t(), large.to(large.dtype), large.double(), large @ large
    events = [event for event in profiler.events() if event.cpu_parent is None]
    found = [_on_large_tensors(event, False) > 0 for event in events if "::" in event.name]
    assert found == [False, False, False, True, True]


def test_it_is_saved_beside_the_run_with_a_trace(experiment, repository, suite, cli):
    folder = experiment(prompts={'a "quoted" \\ name': ["Hi there"]})
    repository()
    (own := suite / "results" / "lora--tiny.json").parent.mkdir()
    run_here(folder).save(own)
    before = own.read_bytes()
    done = cli("explain", folder, "--json")
    (printed,) = done.json()["results"]
    assert (done.code, printed["path"]) == (0, str(own.with_name("lora--tiny.explain.json")))
    assert own.read_bytes() == before
    result = adapterbench.load(printed["path"])
    total = result.explanation.total
    assert total.overhead_pct == result.headline["adapter"].overhead_pct
    parts = total.attributed.overhead_pct + total.unattributed.overhead_pct
    assert parts == pytest.approx(total.overhead_pct, abs=0.002)

    trace = json.loads(gzip.decompress((suite / result.explanation.trace).read_bytes()))
    names = {event["name"] for event in trace["traceEvents"] if event["ph"] == "X"}
    assert {"aten::linear", "model.layers.1.self_attn.v_proj"} <= names
    assert any(name.startswith("adapter: a ") and name.endswith(": decode") for name in names)
    assert str(suite) not in json.dumps(trace)

    assert cli("check", "--json").json()["warnings"] == []
    git(suite, "add", "results")
    git(suite, "commit", "-m", "Measure")
    assert [own["name"] for own in cli("diff", "--json").json()["experiments"]] == ["lora--tiny"]
    assert "is from explain" in cli("diff", printed["path"], own).err
    (folder / "adapter_config.json").write_text(json.dumps(DORA))
    assert "Run explain experiments/lora/tiny on main" in cli("check").out


@pytest.mark.slow
@pytest.mark.parametrize("command", ["explain", "serving"])
def test_a_study_that_is_cut_short_at_any_point_has_a_result(experiment, command):
    study = as_study(
        experiment(adapter_counts=[1, 2], prompts={"a": ["Hi"], "b": ["Go on"]}), command
    )
    measured = Measurements()
    for event in events_of(study):
        measured.add(event)
        if isinstance(event, Timed) or ".studies." in type(event).__module__:
            result = result_of(study, measured)
            assert "lora--tiny" in screen_of(result, "lora--tiny")
            assert BenchmarkResult.model_validate(result.to_dict()).to_dict() == result.to_dict()
    assert result.explanation or result.serving


def test_bad_input_is_refused_before_anything_runs(experiment, suite, cli):
    folder = experiment(use_4bit=True, arms=["unquantized"])
    (folder / "adapter_config.json").unlink()
    done = cli("explain", folder)
    assert done.code == 2 and "has no adapter, which explain needs" in done.err

    other = result_of(load_one(experiment(name="lora/x.explain")), Measurements())
    other.save(suite / "results" / "lora--x.explain.json")
    done = cli("explain", experiment(name="lora/x"))
    assert done.code == 2 and "is the result of another experiment" in done.err
    assert not (suite / "temporary_results").exists()
