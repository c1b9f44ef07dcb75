"""Every command that runs a model runs on a card, and so does `measure()`.

`make gpu-check-pretend` runs them by the command line, with workers of their own.
"""

from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from support import run_here, screen_of
from tiny_models import TASKS

import adapterbench
from benchmarks.planted_peft import LORA_LAYER, commit_each, copy_peft, scaling_the_update
from benchmarks.small_labeller import LABEL_ROWS, plain_matches, write_rows
from benchmarks.small_model import LORA

ACTIVE = LORA | {"init_lora_weights": False}
ONE_PROMPT = {"prompts": {"short": ["Hi there"]}, "max_new_tokens": 2}


def on_the_card(result):
    return (result.run_info.error, result.run_info.hardware.device) == (None, "cuda")


def test_a_run(experiment, cli):
    [printed] = cli(experiment(ACTIVE, **ONE_PROMPT), "--json").json()["results"]
    result = adapterbench.load(printed["path"])
    info = result.generation_info
    base, adapter, merged = (arm.peak_accelerator_memory_mb for arm in info.arms.values())
    assert (on_the_card(result), info.memory.method) == (True, "subtraction")
    assert 0 < base == merged <= adapter
    assert info.arms["adapter"].overhead_ci_pct and info.quality["merged"].against_adapter.unchanged
    assert "Peak GPU memory is" in screen_of(result)


@pytest.mark.parametrize("settings", [{"use_4bit": True, "dtype": "bfloat16"}, {"use_8bit": True}])
def test_a_quantized_base(experiment, settings):
    result = run_here(experiment(ACTIVE, arms=["adapter", "unquantized"], **ONE_PROMPT, **settings))
    base, _, unquantized = result.generation_info.arms.values()
    assert on_the_card(result) and base.size_mb < unquantized.size_mb
    assert base.counts["decode"].flops == unquantized.counts["decode"].flops


@pytest.mark.parametrize("model", ["t5", "vlm", "whisper", "classifier", "vit", "pipeline"])
def test_every_task(experiment, models, model):
    task, targets, settings = TASKS[model]
    lora = {"peft_type": "LORA", "target_modules": targets, "init_lora_weights": False}
    if task == "text-to-image":
        pytest.importorskip("diffusers")
    settings = ONE_PROMPT | {"num_inference_runs": 1} | settings
    result = run_here(experiment(lora, model=models / model, task=task, **settings))
    quality = result.generation_info.quality
    assert on_the_card(result) and quality["adapter"].unchanged is False
    assert quality["merged"].against_adapter.is_finite


def test_compare_chooses_by_the_answers(labellers, scoring, cli):
    found = cli("compare", labellers / "worse", labellers / "good", *scoring, "--json").json()
    assert on_the_card(adapterbench.load(found["path"])) and found["choice"] == "good"
    assert [each["exact_match"] for each in found["candidates"]] == pytest.approx([2 / 3, 1])


def test_explain(experiment):
    result = run_here(experiment(ACTIVE, **ONE_PROMPT), "explain")
    assert on_the_card(result) and result.explanation.total.by_module_type.keys() >= {"q_proj"}
    assert result.explanation.remedies["merged"].output.unchanged


def test_serving(experiment):
    result = run_here(experiment(adapter_counts=[1, 3], dtype="bfloat16", **ONE_PROMPT), "serving")
    three = result.serving.loaded[1]
    assert on_the_card(result) and result.serving.mixed_batch.against_alone.unchanged
    assert three.accelerator_per_adapter_mb == pytest.approx(three.size_per_adapter_mb, rel=0.1)


def test_training_bills_what_cublas_keeps_to_no_arm_and_fit_predicts_it(experiment):
    folder = experiment(arms=["control"], batch_size=4, sequence_length=64, num_inference_runs=1)
    trained, predicted = run_here(folder, "training"), run_here(folder, "fit").fit.training.parts
    arms = trained.training.arms
    assert on_the_card(trained)
    # A workspace takes 8 MiB or more, and the thread of the backward pass opens its own.
    assert arms["adapter"].peak_memory_mb == arms["control"].peak_memory_mb < 8
    tensors = sum(predicted.values()) - predicted["context"] - predicted["allocator_reserve"]
    assert tensors == pytest.approx(arms["adapter"].peak_memory_mb, rel=0.25)


def test_calibrate(experiment, cli):
    found = cli("calibrate", experiment(**ONE_PROMPT), "--json").json()
    assert (found["error"], found["hardware"]["device"], len(found["checks"])) == (None, "cuda", 7)


def test_versions_and_bisect(experiment, cli, tmp_path):
    repo, folder = copy_peft(tmp_path / "repo"), experiment(**ONE_PROMPT, num_inference_runs=1)
    good, bad = commit_each(repo, [{LORA_LAYER: scaling_the_update(1.02)}])
    compared = cli("versions", folder, "--old", Path(peft.__file__).parent, "--new", repo, "--json")
    assert on_the_card(adapterbench.load(compared.json()["path"]))
    assert (compared.code, compared.json()["experiments"][0]["outputs_equal"]) == (1, False)
    ends = ["--repo", repo, "--good", good, "--bad", bad]
    assert cli("bisect", folder, *ends, "--by=output", "--json").json()["commit"] == bad


def test_measure_says_that_it_resets_the_callers_peak(labellers, tiny_model):
    base = hf.AutoModelForCausalLM.from_pretrained(tiny_model, use_kernels=False).cuda()
    model = peft.PeftModel.from_pretrained(base, labellers / "worse").eval()
    tokenizer = hf.AutoTokenizer.from_pretrained(tiny_model)
    torch.empty(2**28, dtype=torch.uint8, device="cuda")
    peak, random_state = torch.cuda.max_memory_allocated() / 2**20, torch.cuda.get_rng_state()
    rows = LABEL_ROWS[:6]
    data = {"name": write_rows("six.jsonl", rows), "num_samples": 1}
    result = adapterbench.measure(
        model, tokenizer, dataset=data, num_inference_runs=1, max_new_tokens=2
    )
    assert on_the_card(result) and torch.equal(torch.cuda.get_rng_state(), random_state)
    assert result.generation_info.matches.correct["adapter"] == plain_matches(
        model, tokenizer, rows
    )
    said = f"statistics on cuda:0. Until then, max_memory_allocated() was {peak:,.1f} MiB."
    assert said in " ".join(str(result).split())
