"""Counts of a step's work, and `diff` on them where the times cannot be compared."""

import pytest
import torch
from support import ignore, run_here

from adapterbench.engines.transformers import operators
from adapterbench.engines.transformers.operators import LiveTensors, Watching
from adapterbench.engines.transformers.passes.bench import set_up
from adapterbench.engines.transformers.passes.counts import count_steps
from adapterbench.experiment.loading import load_one
from benchmarks.small_model import DORA, PREFIX

ONE = {"prompts": {"short": ["Hello"]}, "arms": ["adapter"], "num_inference_runs": 1}


def elsewhere(result):
    result.run_info.timestamp = "2030-01-01"
    result.run_info.hardware = result.run_info.hardware.model_copy(update={"cpu_model": "Laptop"})
    return result


def test_a_run_stores_the_counts_that_a_formula_gives(experiment):
    arms = run_here(experiment(**ONE | {"arms": ["adapter", "merged"]})).generation_info.arms
    assert arms["merged"].counts == arms["base"].counts
    # In each of 2 layers: 64 to 8 to 64 for q_proj, and 64 to 8 to 32 for v_proj.
    per_token = 2 * 2 * 8 * (64 + 64 + 64 + 32)
    for phase, tokens in (("prefill", 5), ("decode", 1)):
        base, adapter = (arms[name].counts[phase] for name in ("base", "adapter"))
        assert adapter.flops - base.flops == tokens * per_token
        # A's output, and then B's, the scaled one and the sum.
        floats = 2 * (8 + 3 * 64 + 8 + 3 * 32)
        assert adapter.allocated_bytes - base.allocated_bytes == 4 * tokens * floats
        assert adapter.operators > base.operators > 0


def test_diff_judges_the_counts_of_another_machine(experiment, cli):
    lora, again = (run_here(experiment(**ONE)) for _ in range(2))
    same = cli("diff", lora.save("main.json"), elsewhere(again).save("laptop.json"))
    assert (same.code, "No regression was found in the counts of work" in same.out) == (0, True)

    dora = elsewhere(run_here(experiment(DORA, **ONE)))
    worse = cli("diff", "main.json", dora.save("dora.json"), "--json")
    [change] = worse.json()["experiments"]
    assert (worse.code, change["status"]) == (1, "not comparable")
    assert (
        "operators that it adds to a prefill step rose" in change["arms"]["adapter"]["reasons"][0]
    )
    assert "Bytes allocated" in cli("diff", "main.json", "dora.json").out
    assert cli("diff", "dora.json", "main.json").code == 0

    dora.meta_info.base_dtypes = ["bfloat16"]
    arm = cli("diff", "main.json", dora.save("dora.json"), "--json").json()["experiments"][0][
        "arms"
    ]
    assert {count["count"] for count in arm["adapter"]["counts"]} == {"flops"}
    dora.run_info.benchmark_config["batch_size"] = 8
    other_work = cli("diff", "main.json", dora.save("dora.json"))
    assert (other_work.code, "nothing to judge" in other_work.out) == (0, True)


def test_live_tensors_are_counted_until_they_are_freed():
    live, outside = LiveTensors(), torch.ones(1000)
    with Watching(live.note):
        kept = (outside + 1)[:10]
        (outside * 2).sum()
        listed = torch.tensor([1.0, 2.0])
    assert (live.now, live.peak) == (4008, 8004)
    del kept, listed
    assert live.now == 0


def test_virtual_tokens_that_the_model_never_reads_are_named(experiment, monkeypatch):
    folder = experiment(PREFIX, **ONE)
    assert "virtual tokens" not in "".join(run_here(folder).run_info.warnings)
    monkeypatch.setattr(
        "peft.PeftModelForCausalLM.generate", lambda m, **k: m.base_model.generate(**k)
    )
    assert "the model never reads them" in "".join(run_here(folder).run_info.warnings)


def test_a_count_that_fails_costs_only_the_counts(experiment, monkeypatch):
    def failing(*_, **__):
        raise AssertionError("planted")

    monkeypatch.setitem(operators._FLOPS, torch.ops.aten.mm, failing)
    result = run_here(experiment())
    assert (result.run_info.status, result.generation_info.arms["adapter"].counts) == (
        "success",
        None,
    )
    assert "could not be counted: planted" in " ".join(result.run_info.warnings)


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_a_gpus_attention_is_counted_where_heads_share_keys(kernel):
    query, key = torch.ones(1, 8, 5, 16), torch.ones(1, 2, 7, 16)
    formula = operators._FLOPS[getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention")]
    assert formula(query, key, key, out_val=None) == 2 * 2 * 8 * 5 * 7 * 16


@pytest.mark.parametrize("setting", ["use_4bit", "use_8bit"])
def test_a_quantized_product_counts_as_the_plain_one(experiment, setting):
    arms = run_here(
        experiment(**ONE | {"arms": ["unquantized"], setting: True})
    ).generation_info.arms
    for phase in ("prefill", "decode"):
        assert arms["base"].counts[phase].flops == arms["unquantized"].counts[phase].flops > 0


def test_flex_attention_costs_only_the_counts(experiment):
    notes = []
    with set_up(load_one(experiment(**ONE)), ignore) as bench:
        bench.arms[0].model.config._attn_implementation = "flex_attention"
        count_steps(bench, notes.append)
        assert not bench.history.like_the_base
    assert "flex_attention is compiled" in notes[-1].text
