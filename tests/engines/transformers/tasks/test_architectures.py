"""A trained LoRA on each architecture must give what plain PEFT gives."""

import json
import shutil

import peft
import pytest
import torch
import transformers as hf
from checkpoints import nudged, rename_keys
from safetensors.torch import load_file, save_file
from support import IDS, QUICK, logits_by_arm, run_here
from tiny_models import TOWER

from adapterbench import InputError
from adapterbench.experiment.loading import load_one

TEXT = {
    "vocab_size": 257,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
}
DENSE = TEXT | {"num_attention_heads": 2, "num_key_value_heads": 2}
NARROW = DENSE | {"head_dim": 16}
WINDOW = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
GEMMA4 = {
    "global_head_dim": 32,
    "vocab_size_per_layer_input": 257,
    "hidden_size_per_layer_input": 8,
}
LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
QWEN_TOWER = {"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 32}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
ARCHITECTURES = {
    "qwen2": (DENSE, SEVEN),
    "qwen3": (NARROW, SEVEN),
    "phi3": (DENSE, SEVEN),
    "gpt2": (TEXT | {"n_head": 2}, ["c_attn"]),
    "gpt_neox": (DENSE, ["query_key_value"]),
    "olmo2": (DENSE, "all-linear"),
    "mistral": (NARROW | {"sliding_window": 4}, SEVEN),
    "gemma3_text": (NARROW | WINDOW, SEVEN),
    "gemma4_text": (NARROW | WINDOW | GEMMA4, SEVEN),
    "mixtral": (DENSE | {"num_local_experts": 4}, ["q_proj", "w1", "w2", "w3"]),
    "qwen3_moe": (NARROW | EXPERTS | {"num_experts": 4}, SEVEN),
    "gpt_oss": (NARROW | WINDOW | {"num_local_experts": 4}, ["q_proj", "v_proj"]),
    "deepseek_v3": (DENSE | LATENT | {"v_head_dim": 8}, ["q_b_proj", "kv_b_proj"]),
    "mamba": (TEXT, ["in_proj", "x_proj"]),
    "mamba2": (
        TEXT | {"num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 4},
        ["in_proj"],
    ),
    "jamba": (
        DENSE | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2},
        ["q_proj", "in_proj"],
    ),
    "lfm2": (DENSE | {"layer_types": ["conv", "full_attention"]}, ["q_proj", "in_proj"]),
    "qwen3_5": (
        {
            "text_config": NARROW
            | LINEAR
            | {"rope_parameters": ROPE | {"mrope_section": [2, 1, 1]}},
            "vision_config": QWEN_TOWER | {"intermediate_size": 32},
        },
        [*SEVEN, "in_proj_qkv"],
    ),
    "gemma3": (
        {"text_config": NARROW | WINDOW, "vision_config": TOWER},
        r".*language_model.*q_proj",
    ),
    "llava": (
        {
            "text_config": DENSE | {"model_type": "llama"},
            "vision_config": TOWER,
            "image_token_index": 256,
        },
        r".*language_model.*q_proj",
    ),
}


@pytest.fixture
def train(suite, tiny_model):
    """Saves a base and an adapter, and returns the folder and the adapted model's logits."""

    def save(name, adapter=None):
        shape, targets = ARCHITECTURES[name]
        wrapped = "vision_config" in shape
        auto = hf.AutoModelForImageTextToText if wrapped else hf.AutoModelForCausalLM
        torch.manual_seed(0)
        auto.from_config(hf.AutoConfig.for_model(name, **shape)).save_pretrained(suite / "base")
        for file in tiny_model.glob("tokenizer*"):
            shutil.copy(file, suite / "base")
        adapter = adapter or peft.LoraConfig(r=2, target_modules=targets, task_type="CAUSAL_LM")
        model = nudged(peft.get_peft_model(auto.from_pretrained(suite / "base"), adapter))
        model.save_pretrained(folder := suite / "adapter")
        brief = {"prompt_tokens": 6, "num_inference_runs": 1, "max_new_tokens": 2}
        (folder / "benchmark_params.json").write_text(json.dumps(QUICK | brief))
        return folder, model(input_ids=torch.tensor([IDS])).logits[0, -len(IDS) :]

    return save


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_trained_lora_runs_as_in_plain_peft(train, name):
    folder, expected = train(name)
    logits = logits_by_arm(folder)
    assert not torch.allclose(logits["base"], expected, atol=1e-4)
    assert torch.allclose(logits["adapter"], expected, atol=1e-5)
    assert torch.allclose(logits["merged"], expected, atol=1e-4)
    result = run_here(folder)
    assert result.meta_info.adapter_weights == "trained"
    assert result.generation_info.arms["adapter"].overhead_pct is not None
    said = " ".join(result.run_info.warnings)
    assert ("no module named gate_proj, k_proj, q_proj, up_proj" in said) == (name == "phi3")
    assert ("given text alone" in said) == (name in ("qwen3_5", "llava"))


def test_a_prefix_on_layers_of_unequal_width(train):
    prefix = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    folder, expected = train("gemma4_text", prefix)
    assert torch.allclose(logits_by_arm(folder)["adapter"], expected, atol=1e-5)
    assert run_here(folder).generation_info.arms["adapter"].overhead_pct is not None


def test_our_own_error_is_not_blamed_on_peft(experiment, monkeypatch):
    def broken(*_):
        raise AttributeError("ours")

    monkeypatch.setattr("adapterbench.engines.transformers.arms.peft_config.beyond_limits", broken)
    with pytest.raises(AttributeError, match="ours"):
        run_here(experiment())


def test_an_error_inside_peft_is(experiment):
    with pytest.raises(InputError, match="PEFT cannot build"):
        run_here(experiment({"peft_type": "LORA", "target_modules": ["q_proj"], "bias": "some"}))


@pytest.mark.parametrize("name", ["llava", "gemma3"])
def test_keys_of_transformers_4_in_a_wrapped_model(train, name):
    folder, expected = train(name)
    rename_keys(folder, lambda key: key.replace(".model.language_model.", ".language_model.model."))
    assert torch.allclose(logits_by_arm(folder)["adapter"], expected, atol=1e-5)


def test_experts_saved_one_by_one_under_transformers_4(train, suite):
    folder, _ = train("qwen3_moe")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": SEVEN[4:]}
    config["base_model_name_or_path"] = str(suite / "base")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    model, tensors = hf.AutoModelForCausalLM.from_pretrained(suite / "base"), {}
    for layer in range(2):
        fused = model.model.layers[layer].mlp.experts
        for expert in range(4):
            gate, up = fused.gate_up_proj.data[expert].chunk(2)
            for part, weight in zip(
                SEVEN[4:], (gate, up, fused.down_proj.data[expert]), strict=True
            ):
                a, b = 0.3 * torch.randn(2, weight.shape[1]), 0.3 * torch.randn(len(weight), 2)
                start = f"base_model.model.model.layers.{layer}.mlp.experts.{expert}.{part}"
                tensors |= {f"{start}.lora_A.weight": a, f"{start}.lora_B.weight": b}
                weight += b @ a
    save_file(tensors, folder / "adapter_model.safetensors")
    expected = model(torch.tensor([IDS])).logits[0]
    assert torch.allclose(logits_by_arm(folder)["adapter"], expected, atol=1e-4)


def test_a_lora_that_also_matches_the_vision_tower_but_was_tuned_on_text(train, cli):
    folder, _ = train("gemma3", peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"))
    assert "reach into the vision tower" in str(load_one(folder).warnings)
    tensors = load_file(file := folder / "adapter_model.safetensors")
    for name, tensor in tensors.items():
        if "vision" in name and "lora_B" in name:
            tensor.zero_()
    save_file(tensors, file)
    found = cli("fit", folder, "--json").json()
    assert found["inference"]["peak_mb"] > 0 and found["training"]["peak_mb"] > 0
