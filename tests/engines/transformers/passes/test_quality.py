import math
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from support import run_here, screen_of
from transformers import AutoModelForCausalLM, AutoTokenizer

from adapterbench.engines.transformers.passes.gaps import Gap, InFloat32
from adapterbench.engines.transformers.tasks.text_generation import TextGeneration
from benchmarks.small_model import LORA

TEXT = "The tide comes in twice a day, and goes out twice a day."


@pytest.fixture
def ids(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model)(TEXT, return_tensors="pt").input_ids


def test_a_trained_lora_against_the_loss_of_the_model(experiment, tiny_model, ids):
    torch.manual_seed(0)
    config = LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model), config)
    before = model(ids, labels=ids)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.01)
    for _ in range(10):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    after = model.eval()(ids, labels=ids)
    model.save_pretrained(folder := experiment(prompts={"train": [TEXT]}))

    result = run_here(folder)
    base, adapter, merged = result.generation_info.quality.values()
    assert adapter.perplexity < 0.8 * base.perplexity
    assert base.perplexity == pytest.approx(math.exp(before.loss.item()), rel=1e-4)
    assert adapter.perplexity == pytest.approx(math.exp(after.loss.item()), rel=1e-4)
    p, q = (torch.distributions.Categorical(logits=o.logits.double()) for o in (before, after))
    apart = (after.logits - before.logits).abs()
    assert adapter.kl_divergence == pytest.approx(
        torch.distributions.kl_divergence(p, q).mean().item(), rel=1e-3
    )
    assert adapter.top1_agreement == pytest.approx(
        (p.mode == q.mode).double().mean().item(), rel=1e-4
    )
    assert adapter.max_logit_difference == pytest.approx(apart.max().item(), rel=1e-4)
    assert adapter.mean_logit_difference == pytest.approx(apart.mean().item(), rel=1e-4)
    assert merged.perplexity == pytest.approx(adapter.perplexity, rel=1e-4)
    assert (adapter.unchanged, merged.against_adapter.unchanged) == (False, True)
    assert "Perplexity" in screen_of(result)
    assert "Merging" not in "".join(result.run_info.warnings)


def test_virtual_tokens_do_not_shift_the_comparison(experiment, tiny_model, ids):
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model), config).eval()
    model.save_pretrained(folder := experiment(prompts={"a": [TEXT]}))
    # The base cannot predict the first token, so no arm is scored on it.
    labels = ids.clone()
    labels[0, 0] = -100
    quality = run_here(folder).generation_info.quality["adapter"]
    expected = math.exp(model(ids, labels=labels).loss.item())
    assert quality.perplexity == pytest.approx(expected, rel=1e-4)
    assert quality.tokens == len(TEXT)


@pytest.mark.parametrize("initialisation", [True, "pissa"])
def test_a_fresh_lora_is_called_the_identity(experiment, initialisation):
    result = run_here(experiment(LORA | {"init_lora_weights": initialisation}))
    assert result.generation_info.quality["adapter"].unchanged
    assert "untrained, so its output equals the base's" in screen_of(result)


def test_merging_into_a_quantized_base_shows_its_drift(experiment):
    result = run_here(experiment(LORA | {"init_lora_weights": False}, use_4bit=True))
    assert result.generation_info.quality["merged"].against_adapter.kl_divergence > 0
    assert any("Merging changes the output" in text for text in result.run_info.warnings)
    assert "the same token as the unmerged model" in screen_of(result)


def test_logits_that_overflow_give_no_figures(experiment):
    result = run_here(experiment(LORA | {"init_lora_weights": False, "lora_alpha": 1e40}))
    quality = result.generation_info.quality
    assert quality["base"].perplexity > 1
    assert (quality["adapter"].perplexity, quality["adapter"].kl_divergence) == (None, None)
    assert "outputs of adapter or the base are not finite" in result.run_info.warnings[0]


def test_the_pass_is_bounded_and_can_be_turned_off(experiment):
    prompts = {"a": ["x" * 10, "y" * 10], "b": ["z" * 25]}
    quality = run_here(experiment(prompts=prompts, quality_tokens=30)).generation_info.quality
    assert quality["base"].tokens == 20
    one = run_here(experiment(prompts={"a": ["x"]})).generation_info.quality["adapter"]
    assert (one.perplexity, one.top1_agreement) == (None, 1)
    assert run_here(experiment(quality=False)).generation_info.quality is None


def test_the_times_outlive_a_quality_pass_that_runs_out_of_memory(experiment, monkeypatch):
    monkeypatch.setattr(TextGeneration, "predict", lambda *_: torch.empty(2**60, dtype=torch.int8))
    result = run_here(experiment())
    assert result.generation_info.quality is None
    assert "Quality could not be measured" in result.run_info.warnings[0]
    assert list(result.headline) == ["adapter", "merged"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_is_judged_by_its_own_rounding(experiment, dtype):
    result = run_here(experiment(LORA | {"init_lora_weights": False}, dtype=dtype))
    adapter, merged = (result.generation_info.quality[arm] for arm in ("adapter", "merged"))
    assert merged.against_adapter.max_logit_difference > 1e-4
    assert (adapter.unchanged, merged.against_adapter.unchanged) == (False, True)
    assert "Merging" not in "".join(result.run_info.warnings)
    pissa = run_here(experiment(LORA | {"init_lora_weights": "pissa"}, dtype=dtype))
    assert pissa.generation_info.quality["adapter"].unchanged


@pytest.mark.parametrize("is_measurable", [True, False])
def test_half_precision_hides_no_quantization(experiment, monkeypatch, is_measurable):
    if not is_measurable:
        monkeypatch.setattr(InFloat32, "__torch_dispatch__", lambda *_: torch.empty(2**60))
    result = run_here(experiment(dtype="bfloat16", arms=["adapter", "merged-8bit"]))
    quality = result.generation_info.quality
    assert quality["adapter"].unchanged is True
    assert quality["merged-8bit"].against_adapter.unchanged is (False if is_measurable else None)
    assert ("run it with --set dtype=float32" in screen_of(result)) is not is_measurable


def test_in_float32_a_model_gives_what_its_widened_copy_does(tiny_model, ids):
    half = AutoModelForCausalLM.from_pretrained(tiny_model, dtype="bfloat16")
    with torch.no_grad(), InFloat32():
        logits = half(ids).logits
    assert {weight.dtype for weight in half.parameters()} == {torch.bfloat16}
    assert torch.allclose(logits, half.float()(ids).logits, atol=1e-6)


@pytest.mark.parametrize(("furthest", "mean", "unchanged"), [(12, 0.4, True), (46, 3, False)])
def test_a_deep_models_rounding_is_allowed_for(furthest, mean, unchanged):
    """In epsilons: a trained LoRA on the default model, against its merge and against the base."""
    model, reference = torch.nn.Linear(1, 1, dtype=torch.bfloat16), torch.full((4, 1000), 30.0)
    epsilon = 30 * torch.finfo(torch.bfloat16).eps
    rows = reference + mean * epsilon
    rows[0, 0] = 30 + furthest * epsilon
    workload = SimpleNamespace(output="tokens", model=model)
    gap = Gap(workload)
    gap.add(rows, reference)
    assert gap.difference().unchanged is unchanged


@pytest.mark.parametrize("is_identity", [True, False])
def test_only_an_adapter_that_equals_the_base_is_compared_on_one_input(experiment, is_identity):
    quality = run_here(
        experiment(LORA | {"init_lora_weights": is_identity})
    ).generation_info.quality
    base, adapter, merged = quality.values()
    assert adapter.tokens == merged.tokens == (8 if is_identity else base.tokens)
    assert (adapter.perplexity == base.perplexity, adapter.unchanged) == (is_identity, is_identity)
