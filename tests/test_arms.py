import json
import pickle

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from support import ROOT, ignore, run_here
from transformers import AutoModelForCausalLM

from adapterbench.errors import InputError
from adapterbench.experiment import load_one
from adapterbench.experiment.suite import experiment_name, find_experiments
from adapterbench.measure.bench import set_up
from adapterbench.measure.timing import time_once
from adapterbench.tensors import tensors_of, unique
from benchmarks.small_model import DORA, LORA, PREFIX

IDS = torch.arange(1, 9)[None]
ACTIVE = LORA | {"init_lora_weights": False, "lora_dropout": 0.5}


def logits_by_arm(folder):
    with set_up(load_one(folder), ignore) as bench:
        assert not any(module.training for arm in bench.arms for module in arm.model.modules())
        return {arm.name: arm.model(IDS).logits for arm in bench.arms}


@pytest.mark.parametrize(
    ("adapter", "identity"),
    [
        (ACTIVE, False),
        (DORA | {"init_lora_weights": False}, False),
        (LORA | {"init_lora_weights": "olora"}, True),
        (LORA | {"init_lora_weights": "pissa"}, True),
        ({"peft_type": "IA3", "init_ia3_weights": False}, False),
    ],
)
def test_no_arm_changes_the_base(experiment, tiny_model, adapter, identity):
    original = AutoModelForCausalLM.from_pretrained(tiny_model)(IDS).logits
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
        master(IDS)
        master.register_forward_pre_hook(lambda model, args: seen.append(model))
        for _ in range(2):
            time_once(bench, bench.requests["short"][0])
    assert len({id(model) for model in [master, *seen]}) == 3
    assert all(unique(tensors_of(m)).keys() == unique(tensors_of(master)).keys() for m in seen)


def test_a_write_to_the_base_voids_the_run(experiment):
    with pytest.raises(RuntimeError, match="wrote into the base"):  # noqa: SIM117
        with set_up(load_one(experiment()), ignore) as bench:
            next(bench.arms[1].model.parameters()).data[3, 3] += 1


@pytest.mark.parametrize("folder", find_experiments([ROOT / "experiments"]), ids=experiment_name)
def test_shipped_adapters_run(experiment, folder):
    config = json.loads((folder / "adapter_config.json").read_text())
    arms = run_here(experiment(config)).generation_info.arms
    assert arms["adapter"].total_time > 0
    assert bool(arms["merged"].skipped) is (config["peft_type"] == "PREFIX_TUNING")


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


@pytest.mark.parametrize(("setting", "dtype"), [("use_4bit", "nf4"), ("use_8bit", "int8")])
def test_a_quantized_base_has_the_same_parameters_in_fewer_bytes(experiment, setting, dtype):
    plain = run_here(experiment()).meta_info
    result = run_here(experiment(arms=["adapter", "merged", "unquantized"], **{setting: True}))
    assert dtype in result.meta_info.base_dtypes
    assert result.meta_info.parameters == plain.parameters
    assert result.meta_info.model_size.base_model_bytes < plain.model_size.base_model_bytes / 2
    assert list(result.headline) == ["adapter", "merged", "unquantized"]


def test_random_weights_need_no_weights_file(experiment, tiny_model, tmp_path):
    (tmp_path / "shape").mkdir()
    for file in tiny_model.glob("*.json"):
        (tmp_path / "shape" / file.name).write_bytes(file.read_bytes())
    result = run_here(experiment(model=tmp_path / "shape", random_weights=True))
    assert result.meta_info.base_weights == "random"
    with pytest.raises(InputError, match=r"model_id: .* cannot be loaded"):
        run_here(experiment(model=tmp_path / "shape"))


def test_a_config_from_another_model_or_version_runs_with_warnings(experiment):
    saved = PREFIX | {"token_dim": 3072, "num_layers": 28, "enable_lora": None, "future": 3}
    run = run_here(experiment(saved)).run_info
    assert run.peft_config["num_layers"] == 2
    warnings = "\n".join(run.warnings)
    assert "token_dim=3072, num_layers=28" in warnings
    assert "future" in warnings
    assert "enable_lora" not in warnings


@pytest.fixture
def trained(experiment, tiny_model):
    """A folder as `save_pretrained` leaves it, and the logits of the model that was saved."""
    folder = experiment()
    config = LoraConfig(target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model), config).eval()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_()
    model.save_pretrained(folder)
    params = json.loads((folder / "benchmark_params.json").read_text())
    del params["model_id"]
    (folder / "benchmark_params.json").write_text(json.dumps(params))
    return folder, model(IDS).logits


def test_trained_weights_run_on_their_own_base(trained):
    folder, expected = trained
    assert torch.allclose(logits_by_arm(folder)["adapter"], expected, atol=1e-5)
    assert run_here(folder).meta_info.adapter_weights == "trained"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda weights: {}, "holds no tensors"),
        (lambda weights: {f"other.{k}": v for k, v in weights.items()}, "load into nothing"),
        (lambda weights: dict(list(weights.items())[:2]), "are missing"),
        (lambda weights: {k: torch.zeros(3, 3) for k in weights}, "does not fit"),
    ],
)
def test_weights_that_do_not_load_are_refused(trained, damage, message):
    file = trained[0] / "adapter_model.safetensors"
    save_file(damage({k: v.clone() for k, v in load_file(file).items()}), file)
    with pytest.raises(InputError, match=message):
        run_here(trained[0])


def test_pickled_weights_cannot_run_code(experiment, suite):
    class Payload:
        def __reduce__(self):
            return open, (str(suite / "ran"), "w")

    folder = experiment()
    (folder / "adapter_model.bin").write_bytes(pickle.dumps(Payload(), protocol=2))
    with pytest.raises(InputError, match="not a file of plain tensors"):
        run_here(folder)
    assert not (suite / "ran").exists()
