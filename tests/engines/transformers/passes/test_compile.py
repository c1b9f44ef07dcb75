from functools import partial

import pytest
import torch
from support import run_here

from adapterbench import load
from adapterbench.worker.timing import loop
from benchmarks.small_model import LORA, save_small_model


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    return save_small_model(tmp_path_factory.mktemp("one"), num_hidden_layers=1)


@pytest.fixture
def traced_only(monkeypatch):
    """Real tracing, guards and graph breaks, without the minutes of building C++."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    yield
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.real_workers
def test_a_compiled_run_is_quiet_and_reports_compiling_apart(experiment, cli, suite, monkeypatch):
    # Most of the C++ compiler's time would go to the headers of vector instructions.
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")
    monkeypatch.setenv("TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS", "0")
    options = {"prompts": {"short": ["Hi there"]}, "max_new_tokens": 1, "arms": ["control"]}
    run = cli(experiment(torch_compile=True, **options))
    assert run.code == 0, run.err
    assert all(line.startswith("lora--tiny: ") for line in run.err.splitlines())
    assert "Compile: base" in run.out
    arms = load(suite / "temporary_results" / "lora--tiny.json").generation_info.arms
    assert [arm.compile.graphs for arm in arms.values()] == [1, 1]
    assert all(arm.compile.time > 0 for arm in arms.values())


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_all_arms_are_compiled_before_timing(experiment, traced_only, monkeypatch, cache):
    adapter, calls = LORA | {"init_lora_weights": False}, []
    brief = {"prompts": {"short": ["Hi there"], "long": ["Go on. " * 9]}, "max_new_tokens": 3}
    plain = run_here(experiment(adapter, **brief)).generation_info
    real = loop.Lineup.run
    monkeypatch.setattr(loop.Lineup, "run", lambda *args: calls.append(1) or real(*args))
    folder = experiment(adapter, torch_compile=True, cache_implementation=cache, **brief)
    info = run_here(folder).generation_info
    assert len({arm.compile.graphs for arm in info.arms.values()}) == 1
    assert info.arms["adapter"].compile.graphs > 0
    assert len(calls) == info.sampling.generations
    texts = [i.by_category["long"].samples[0].generated_text for i in (plain, info)]
    assert texts[0] == texts[1]


@pytest.mark.slow
def test_graph_breaks_are_counted_for_their_arm(experiment, traced_only):
    options = {"prompts": {"short": ["Hi there"]}, "max_new_tokens": 1, "arms": ["adapter"]}
    adapter = {"peft_type": "POLY", "target_modules": ["q_proj"]}
    arms = run_here(experiment(adapter, torch_compile=True, **options)).generation_info.arms
    assert arms["base"].compile.graph_breaks == 0
    assert arms["adapter"].compile.graph_breaks > 0
    assert arms["adapter"].compile.graph_break_reasons


def test_a_generation_that_compiled_is_timed_again(experiment, monkeypatch):
    counts, calls, real = iter([0, 1] + [1] * 99), [], loop.Lineup.run
    monkeypatch.setattr(loop, "graphs_compiled", counts.__next__)
    monkeypatch.setattr(loop.Lineup, "run", lambda *args: calls.append(1) or real(*args))
    assert run_here(experiment()).generation_info.sampling.generations == len(calls) - 1
