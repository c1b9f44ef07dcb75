"""`fit` against real runs of tiny models."""

import json
import re
import shutil

import peft
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from support import run_here, screen_of, slow

from adapterbench import load
from adapterbench.commands.fit.events import LARGEST_BATCH
from adapterbench.commands.fit.passes import largest_batch
from benchmarks.small_model import DORA, LORA, PREFIX
from benchmarks.training import tensor_peak_mb

WIDE = LORA | {"r": 64}
SHAPE = {"batch_size": 4, "sequence_length": 40, "num_inference_runs": 1}


@pytest.mark.parametrize(
    ("model", "adapter", "settings", "within"),
    [
        (None, LORA, {"gradient_accumulation_steps": 3}, 0.02),
        slow(None, DORA, {"gradient_checkpointing": True, "autocast": "bfloat16"}, 0.02),
        slow(None, PREFIX, {"optimizer": "sgd"}, 0.02),
        (None, LORA, {"use_4bit": True}, 0.1),
        slow(
            None,
            WIDE,
            {"use_4bit": True, "dtype": "bfloat16", "optimizer": "paged_adamw_8bit"},
            0.1,
        ),
        (None, LORA, {"optimizer": "paged_adamw_32bit"}, 0.05),
        slow("t5", LORA | {"target_modules": ["q", "v"]}, {}, 0.02),
        slow("classifier", LORA | {"target_modules": ["query"]}, {}, 0.02),
        slow("vit", LORA | {"target_modules": "all-linear"}, {}, 0.02),
    ],
)
def test_training_is_as_measured(experiment, models, tiny_model, model, adapter, settings, within):
    folder = experiment(adapter, model=models / model if model else tiny_model, **SHAPE | settings)
    found, arms = run_here(folder, "fit").fit, run_here(folder, "training").training.arms
    assert [found.inference.unavailable, found.training.unavailable] == [None, None]
    for predicted, measured in (
        (found.training, arms["adapter"]),
        (found.full_training, arms["full"]),
    ):
        if not measured.skipped:
            assert predicted.peak_mb == pytest.approx(measured.peak_memory_mb, rel=within)
            assert predicted.parts["weights"] == pytest.approx(measured.memory["weights"], abs=0.01)
            state = measured.memory["optimizer_state"]
            assert predicted.parts["optimizer_state"] == pytest.approx(state, abs=0.005)


@pytest.mark.parametrize(("prompt", "new"), [(120, 4), (4, 120)])
def test_inference_is_as_measured(experiment, tiny_model, prompt, new):
    folder = experiment(prompt_tokens=prompt, max_new_tokens=new, batch_size=8)
    found = run_here(folder, "fit").fit.inference
    base = hf.AutoModelForCausalLM.from_pretrained(tiny_model)
    model, ids = peft.get_peft_model(base, peft.get_peft_config(LORA)), torch.ones(8, prompt).long()
    tokens = {"min_new_tokens": new, "max_new_tokens": new, "attention_mask": ids}
    measured = tensor_peak_mb(model, lambda: model.generate(input_ids=ids, **tokens))
    assert found.peak_mb == pytest.approx(measured, rel=0.05)
    # Two layers, keys and values, two heads of 16 and four bytes, for all but the last token.
    assert found.parts["kv_cache"] == pytest.approx(8 * 123 * 2 * 2 * 32 * 4 / 2**20, abs=0.001)


@pytest.mark.slow
def test_a_config_alone_with_a_memory_limit(experiment, suite, cli):
    shape = {"hidden_size": 4096, "num_hidden_layers": 2, "vocab_size": 8000, "dtype": "bfloat16"}
    hf.LlamaConfig(**shape).save_pretrained(suite / "model")
    folder = experiment(model=suite / "model", device="cuda", sequence_length=1024)

    def fit(*options):
        return cli("fit", folder, "--json", *options).json()

    found = fit("--memory", "3")
    largest, savings = found["training"]["largest_batch"], found["training"]["savings"]
    weights = 2 * (2 * 8000 * 4096 + 2 * 4096 * (4 * 4096 + 3 * 11008)) / 2**20
    assert found["inference"]["parts"]["weights"] == pytest.approx(weights, abs=2)
    parts = found["training"]["parts"]
    tensors = found["training"]["peak_mb"] - parts["allocator_reserve"] - parts["context"]
    assert (parts["context"], parts["allocator_reserve"]) == pytest.approx(
        (600, 0.12 * tensors), abs=0.01
    )
    assert [found[job]["fits"] for job in ("training", "full_training")] == [True, False]
    peaks = [fit(f"--set=batch_size={n}")["training"]["peak_mb"] for n in (largest, largest + 1)]
    assert peaks[0] <= 3 * 1024 < peaks[1]
    assert list(savings) == ["use_4bit", "gradient_checkpointing", "half_length"]
    assert (
        savings["half_length"]["peak_mb"] == fit("--set=sequence_length=512")["training"]["peak_mb"]
    )
    screen = screen_of(load(fit("--memory", "1.4")["path"]))
    assert "does not fit in 1.4 GiB. It would with 4 bits." in screen
    assert "CUDA context" in screen
    assert cli("report", "temporary_results", "-o", "r.html").code == 0
    assert cli("fit", folder, "--memory", "0").code == 2


@pytest.mark.slow
def test_a_head_that_the_checkpoint_keeps_apart_is_counted(experiment, models, suite):
    config = json.loads((models / "t5/config.json").read_text())
    weights = []
    for tied in (True, False):
        (suite / f"{tied}").mkdir()
        (suite / f"{tied}/config.json").write_text(
            json.dumps(config | {"tie_word_embeddings": tied})
        )
        folder = experiment(LORA | {"target_modules": ["q"]}, model=suite / f"{tied}")
        weights.append(run_here(folder, "fit").fit.inference.parts["weights"])
    assert weights[1] - weights[0] == pytest.approx(257 * 32 * 4 / 2**20, abs=0.002)


def test_what_needs_values_gets_no_guess(experiment, cli):
    ran = cli("fit", experiment(optimizer="adafactor"), "--json")
    found = ran.json()
    assert (ran.code, found["training"]["peak_mb"], found["inference"]["unavailable"]) == (
        1,
        None,
        None,
    )
    assert "cannot run on fake tensors" in found["training"]["unavailable"]
    assert cli("fit", experiment(LORA | {"target_modules": ["nothing"]})).code == 2


@given(
    st.lists(st.tuples(st.integers(0, 999), st.integers(0, 99)), min_size=1), st.integers(0, 9999)
)
def test_the_search_finds_the_largest_batch(lines, limit):
    def peak(size):
        return max(start + slope * size for start, slope in lines)

    fitting = (size for size in range(LARGEST_BATCH, 0, -1) if peak(size) <= limit)
    assert largest_batch(peak, limit) == next(fitting, 0)


@pytest.mark.parametrize(
    ("scheme", "bytes_each"),
    [
        ({"quant_method": "gptq", "bits": 4, "group_size": 128}, 0.5 + 2.5 / 128),
        ({"quant_method": "awq", "bits": 4, "group_size": 64}, 0.5 + 2.5 / 64),
        ({"quant_method": "fp8"}, 1),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 0.5 + 4 / 64),
    ],
)
def test_a_base_that_was_published_quantized(experiment, suite, scheme, bytes_each):
    shape = {
        "hidden_size": 1024,
        "intermediate_size": 2048,
        "num_hidden_layers": 1,
        "vocab_size": 512,
    }
    hf.LlamaConfig(**shape, dtype="bfloat16").save_pretrained(suite / "model")
    file = suite / "model/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": scheme}))
    found = run_here(experiment(model=suite / "model", device="cuda"), "fit").fit
    weights = bytes_each * 1024 * (4 * 1024 + 3 * 2048) + 2 * 2 * 512 * 1024
    assert found.inference.parts["weights"] == pytest.approx(weights / 2**20, abs=0.15)
    # PEFT's recipe for bitsandbytes puts both embeddings in float32.
    more = 2 if scheme["quant_method"] == "bitsandbytes" else 0
    assert found.training.parts["weights"] == pytest.approx(weights / 2**20 + more, abs=0.15)
    assert found.full_training is None


def test_float32_on_a_gpu_keeps_the_scores_of_attention(experiment):
    cpu, gpu = (
        run_here(
            experiment(device=device, dtype="float32", sequence_length=256), "fit"
        ).fit.training
        for device in ("cpu", "cuda")
    )
    scores_of_a_layer = 4 * 256 * 256 * 4 / 2**20
    assert gpu.parts["activations"] > cpu.parts["activations"] + scores_of_a_layer


def test_a_card_before_ampere_keeps_those_scores_in_half_precision(experiment, cli):
    folder = experiment(device="cuda", dtype="float16", sequence_length=256)
    old, planned = (cli("fit", folder, "--json", *flag).json() for flag in (["--old-card"], []))
    scores_of_a_layer = 4 * 256 * 256 * 4 / 2**20
    assert old["training"]["peak_mb"] > planned["training"]["peak_mb"] + scores_of_a_layer
    assert planned["training"]["peak_on_old_card_mb"] == old["training"]["peak_mb"]
    assert "On a T4 or V100 it needs" in " ".join(screen_of(load(planned["path"])).split())


@pytest.mark.slow
def test_a_mixture_of_experts_in_float32(experiment, suite, tiny_model):
    shape = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 512}
    experts = {"moe_intermediate_size": 32, "num_experts": 8, "num_experts_per_tok": 2}
    hf.Qwen3MoeConfig(**shape, **experts).save_pretrained(suite / "model")
    folder = experiment(model=suite / "model", random_weights=True, **SHAPE)
    found, arms = run_here(folder, "fit").fit, run_here(folder, "training").training.arms
    assert found.training.peak_mb == pytest.approx(arms["adapter"].peak_memory_mb, rel=0.05)
    assert found.full_training.peak_mb == pytest.approx(arms["full"].peak_memory_mb, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("adapter", "dtype"),
    [(DORA, "bfloat16"), ({"peft_type": "VERA", "target_modules": ["q_proj"]}, "float32")],
)
def test_many_adapters_are_those_that_serving_loads(experiment, cli, adapter, dtype):
    folder = experiment(adapter, dtype=dtype, adapter_counts=[3], num_inference_runs=1)
    one, many = (cli("fit", folder, "--json", f"--adapters={n}").json() for n in (1, 2001))
    [row] = run_here(folder, "serving").serving.loaded
    more = many["inference"]["peak_mb"] - one["inference"]["peak_mb"]
    assert more == pytest.approx(2000 * row.size_per_adapter_mb, rel=0.01, abs=0.1)
    assert many["training"] == one["training"]


def test_many_adapters_lead_with_inference_and_the_requests_that_fit(experiment, cli):
    folder = experiment(prompt_tokens=50)
    ran = cli("fit", folder, "--adapters=20", "--memory=0.01")
    assert ran.out.split("\n\n")[1].startswith("Inference with 20 adapters loaded needs")
    assert re.search(r"request of 50 tokens and 4 new ones takes .* so \d+ fit at once", ran.said)
    assert cli("fit", folder, "--adapters=0").code == 2


def test_the_layers_that_a_published_base_leaves_unquantized_count_in_full(
    experiment, suite, tiny_model
):
    four = hf.BitsAndBytesConfig(
        load_in_4bit=True, llm_int8_skip_modules=["lm_head", "model.layers.1"]
    )
    packed = hf.AutoModelForCausalLM.from_pretrained(
        tiny_model, quantization_config=four, device_map="cpu"
    )
    packed.save_pretrained(shutil.copytree(tiny_model, suite / "packed"))
    predicted = run_here(experiment(model=suite / "packed"), "fit").fit.inference.parts["weights"]
    saved = (suite / "packed/model.safetensors").stat().st_size / 2**20
    assert predicted == pytest.approx(saved, rel=0.05)
