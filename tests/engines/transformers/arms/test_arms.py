import pytest
import torch
from support import IDS, ignore, logits_by_arm, run_here
from transformers import AutoModelForCausalLM

from adapterbench.engines.transformers.passes import untimed
from adapterbench.engines.transformers.passes.bench import set_up
from adapterbench.engines.transformers.passes.timing import time_once
from adapterbench.engines.transformers.passes.untimed import BRIEF_S
from adapterbench.engines.transformers.tensors import tensors_of, unique
from adapterbench.experiment.loading import load_one
from benchmarks.small_model import DORA, LORA, PREFIX

LOFTQ = {"loftq_bits": 4, "loftq_iter": 1}
ACTIVE = LORA | {"init_lora_weights": False, "lora_dropout": 0.5}


@pytest.mark.parametrize(
    ("adapter", "identity"),
    [
        (ACTIVE, False),
        (DORA | {"init_lora_weights": False}, False),
        (LORA | {"init_lora_weights": "olora"}, True),
        (LORA | {"init_lora_weights": "pissa"}, True),
        (LORA | {"init_lora_weights": "pissa_niter_2"}, True),
        (LORA | {"init_lora_weights": "orthogonal"}, True),
        (LORA | {"init_lora_weights": "gaussian"}, True),
        (LORA | {"init_lora_weights": "loftq", "loftq_config": LOFTQ}, False),
        (ACTIVE | {"modules_to_save": ["norm"], "bias": "all"}, False),
        ({"peft_type": "IA3", "init_ia3_weights": False}, False),
    ],
)
def test_no_arm_changes_the_base(experiment, tiny_model, adapter, identity):
    original = AutoModelForCausalLM.from_pretrained(tiny_model)(torch.tensor([IDS])).logits[0]
    logits = logits_by_arm(experiment(adapter))
    assert torch.equal(logits["base"], original)
    assert torch.allclose(logits["adapter"], original, atol=1e-4) is identity
    assert torch.allclose(logits["merged"], logits["adapter"], atol=1e-4)


def test_arms_own_only_the_weights_that_they_change(experiment):
    with set_up(load_one(experiment(ACTIVE)), ignore) as bench:
        base, adapter, merged = (arm.model for arm in bench.arms)
    shared = unique(base.parameters()).keys()
    assert shared <= unique(adapter.parameters()).keys()
    own = {n.split(".")[-2] for n, p in merged.named_parameters() if unique([p]).keys() - shared}
    assert own == {"q_proj", "v_proj"}
    assert not any("peft" in type(m).__module__ for m in [*base.modules(), *merged.modules()])


def test_each_generation_runs_on_new_copies_over_the_same_weights(experiment):
    seen = []
    with set_up(load_one(experiment(arms=["control"], use_8bit=True)), ignore) as bench:
        master = bench.arms[0].model
        master(torch.tensor([IDS]))
        master.register_forward_pre_hook(lambda model, args: seen.append(model))
        for _ in range(2):
            time_once(bench, bench.requests["short"][0])
    assert len({id(model) for model in [master, *seen]}) == 3
    assert all(unique(tensors_of(m)).keys() == unique(tensors_of(master)).keys() for m in seen)


@pytest.mark.parametrize(("last_took", "calls"), [(0.01, 8), (1.0, 4)])
def test_a_brief_generation_first_runs_untimed_on_its_copies(
    experiment, monkeypatch, last_took, calls
):
    monkeypatch.setattr(untimed, "BRIEF_S", BRIEF_S)
    seen = []
    with set_up(load_one(experiment()), ignore) as bench:
        bench.arms[0].model.register_forward_pre_hook(lambda model, args: seen.append(model))
        bench.rehearsals.last_run["short"] = {"prefill": [[last_took]]}
        generation, _ = time_once(bench, bench.requests["short"][0])
    assert (len(seen), len(set(seen)), generation.steps) == (calls, 1, 4)


def test_a_write_to_the_base_voids_the_run(experiment):
    with pytest.raises(RuntimeError, match="wrote into the base"):  # noqa: SIM117
        with set_up(load_one(experiment()), ignore) as bench:
            next(bench.arms[1].model.parameters()).data[3, 3] += 1


def test_sizes_come_from_the_tensors(experiment, tiny_model):
    meta = run_here(experiment(dtype="bfloat16")).meta_info
    base = AutoModelForCausalLM.from_pretrained(tiny_model)
    lora = 2 * (8 * (64 + 64) + 8 * (64 + 32))
    assert meta.parameters.base_params == base.num_parameters()
    assert meta.parameters.trainable_params == lora
    assert meta.parameters.total_params == base.num_parameters() + lora
    buffers = sum(buffer.nbytes for buffer in base.buffers())
    assert meta.model_size.base_model_bytes == 2 * base.num_parameters() + buffers
    assert meta.model_size.adapter_bytes == 4 * lora
    assert (meta.base_dtypes, meta.adapter_dtypes) == (["bfloat16"], ["float32"])
    assert meta.adapted_modules[0] == "model.layers.0.self_attn.q_proj"


def test_the_adapter_can_keep_the_dtype_of_the_base(experiment):
    meta = run_here(experiment(dtype="bfloat16", autocast_adapter_dtype=False)).meta_info
    assert meta.adapter_dtypes == ["bfloat16"]


def test_a_pattern_that_matches_nothing_gets_a_warning(experiment):
    adapter = LORA | {"rank_pattern": {"q_proj": 2, "v_prj": 2}, "exclude_modules": ["k_prj"]}
    excluded, pattern, *_ = run_here(experiment(adapter)).run_info.warnings
    assert 'exclude_modules: "k_prj" matches no module' in excluded
    assert 'rank_pattern: "v_prj" matches no module' in pattern


def test_a_config_from_another_model_or_version_runs_with_warnings(experiment):
    saved = PREFIX | {"token_dim": 3072, "num_layers": 28, "enable_lora": None, "future": 3}
    run = run_here(experiment(saved)).run_info
    assert run.peft_config["num_layers"] == 2
    warnings = "\n".join(run.warnings)
    assert "token_dim=3072, num_layers=28" in warnings
    assert "future" in warnings
    assert "enable_lora" not in warnings
