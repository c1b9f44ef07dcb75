"""`fit` against real runs of tiny models."""

import json

import peft
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from support import run_here, screen_of

from adapterbench import load
from adapterbench.studies.fit.search import LARGEST_BATCH, largest_batch
from benchmarks.small_model import DORA, LORA, PREFIX
from benchmarks.training import tensor_peak_mb

SHAPE = {"batch_size": 4, "sequence_length": 40, "num_inference_runs": 1}


@pytest.mark.parametrize(
    ("model", "adapter", "settings", "within"),
    [
        (None, LORA, {"gradient_accumulation_steps": 3}, 0.02),
        (None, DORA, {"gradient_checkpointing": True, "autocast": "bfloat16"}, 0.02),
        (None, PREFIX, {"optimizer": "sgd"}, 0.02),
        (None, LORA, {"use_4bit": True}, 0.1),
        ("t5", LORA | {"target_modules": ["q", "v"]}, {}, 0.02),
        ("classifier", LORA | {"target_modules": ["query"]}, {}, 0.02),
        ("vit", LORA | {"target_modules": "all-linear"}, {}, 0.02),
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


def test_a_config_alone_with_a_memory_limit(experiment, suite, cli, in_process):
    shape = {"hidden_size": 4096, "num_hidden_layers": 2, "vocab_size": 8000, "dtype": "bfloat16"}
    hf.LlamaConfig(**shape).save_pretrained(suite / "model")
    folder = experiment(model=suite / "model", device="cuda", sequence_length=1024)

    def fit(*options):
        return cli("fit", folder, "--json", *options).json()

    found = fit("--memory", "3")
    largest, savings = found["training"]["largest_batch"], found["training"]["savings"]
    weights = 2 * (2 * 8000 * 4096 + 2 * 4096 * (4 * 4096 + 3 * 11008)) / 2**20
    assert found["inference"]["parts"]["weights"] == pytest.approx(weights, abs=2)
    assert [found[job]["fits"] for job in ("training", "full_training")] == [True, False]
    peaks = [fit(f"--set=batch_size={n}")["training"]["peak_mb"] for n in (largest, largest + 1)]
    assert peaks[0] <= 3 * 1024 < peaks[1]
    assert list(savings) == ["use_4bit", "gradient_checkpointing", "half_length"]
    assert (
        savings["half_length"]["peak_mb"] == fit("--set=sequence_length=512")["training"]["peak_mb"]
    )
    screen = screen_of(load(fit("--memory", "1")["path"]))
    assert "does not fit in 1 GiB. It would with 4 bits." in screen
    assert "CUDA context" in screen
    assert cli("report", "temporary_results", "-o", "r.html").code == 0
    assert cli("fit", folder, "--memory", "0").code == 2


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


def test_what_needs_values_gets_no_guess(experiment, cli, in_process):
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
