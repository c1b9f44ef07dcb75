"""Checkpoints as other people's trainers leave them."""

import json
import shutil

import peft
import pytest
import torch
import transformers as hf
from checkpoints import edit_config, nudged, rename_keys, save_adapter
from safetensors.torch import load_file, save_file
from support import QUICK, ignore, run_here

from adapterbench import InputError
from adapterbench.engines.transformers.passes.bench import set_up
from adapterbench.experiment.loading import load_one
from adapterbench.settings.layers import Layer

WEIGHTS = "adapter_model.safetensors"


def quick(folder, **settings):
    brief = {"device": "cpu", "num_inference_runs": 1} | settings
    (folder / "benchmark_params.json").write_text(json.dumps(brief))
    return folder


@pytest.fixture
def lora(suite, tiny_model):
    config = peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM")
    return quick(save_adapter(suite / "out", tiny_model, config), **QUICK, prompt_tokens=8)


@pytest.mark.parametrize(
    "name", ["pytorch_model.bin", "model.safetensors", "adapter_model.pt", "adapter.safetensors"]
)
def test_weights_under_another_name_are_never_passed_over(lora, name):
    shutil.copy(lora / WEIGHTS, lora / name)
    (lora / "optimizer.pt").write_text("")
    assert [name in warning for warning in load_one(lora).warnings] == [True]
    (lora / WEIGHTS).unlink()
    with pytest.raises(InputError, match=f"{name}: these weights would be ignored. Rename"):
        load_one(lora)


def test_weights_that_name_no_base_get_a_warning(lora, tiny_model):
    edit_config(lora, base_model_name_or_path=None)
    assert "names no base for its weights, so model_id=" in load_one(lora).warnings[0]
    assert load_one(lora, [Layer("--set", {"model_id": str(tiny_model)})]).warnings == []


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module."])
def test_a_wrappers_prefix_is_named(lora, prefix):
    rename_keys(lora, lambda key: prefix + key)
    with pytest.raises(InputError, match=f'its keys hold "{prefix}"'):
        run_here(lora)


def test_tensors_that_zero_3_saved_empty(lora):
    save_file({key: torch.empty(0) for key in load_file(lora / WEIGHTS)}, lora / WEIGHTS)
    with pytest.raises(InputError, match="4 of its tensors are empty, as DeepSpeed's ZeRO-3"):
        run_here(lora)


def test_an_activated_lora_is_not_called_untrained(lora):
    edit_config(lora, alora_invocation_tokens=[250, 251])
    said = " ".join(run_here(lora).run_info.warnings)
    assert ("invocation" in said, "before training" in said) == (True, False)


def test_trained_experts_are_not_called_fresh(lora, experiment):
    folder = experiment({"peft_type": "XLORA", "adapters": {"0": "a", "1": "b"}}, max_new_tokens=2)
    for name in "ab":
        shutil.copytree(lora, folder / name, ignore=shutil.ignore_patterns("bench*"))
    assert run_here(folder).meta_info.adapter_weights == "trained"


@pytest.mark.parametrize(
    ("base", "auto", "labels", "task_type", "targets", "task"),
    [
        ("bert", "ForSequenceClassification", 6, "SEQ_CLS", ["query"], "forward"),
        ("classifier", "ForSequenceClassification", 1, "SEQ_CLS", ["query"], "forward"),
        ("bert", "ForTokenClassification", 9, "TOKEN_CLS", ["query"], "forward"),
        ("bert", "ForQuestionAnswering", 2, "QUESTION_ANS", ["query"], "forward"),
        ("llama", "ForSequenceClassification", 4, "SEQ_CLS", ["q_proj"], "forward"),
        ("t5", "ForSequenceClassification", 3, "SEQ_CLS", ["q"], "forward"),
        ("vit", "ForImageClassification", 7, None, ["q_proj"], "forward"),
        ("bert", "", None, "FEATURE_EXTRACTION", ["query"], "forward"),
        ("llama", "", None, None, ["q_proj"], "forward"),
        ("t5", "ForSeq2SeqLM", None, "SEQ_2_SEQ_LM", ["q"], "seq2seq"),
        ("whisper", "ForSpeechSeq2Seq", None, None, ["q_proj"], "speech-to-text"),
        ("whisper", "ForSpeechSeq2Seq", None, None, ".*decoder.*q_proj", "speech-to-text"),
        ("vlm", "ForImageTextToText", None, "CAUSAL_LM", ["q_proj"], "image-text-to-text"),
    ],
)
def test_the_checkpoint_says_what_it_is(
    suite, models, tiny_model, base, auto, labels, task_type, targets, task
):
    path, head = tiny_model if base == "llama" else models / base, {}
    if labels:
        head = {"num_labels": labels, "ignore_mismatched_sizes": True}
    # A pooler that the base lacks is drawn at random, and PEFT does not save it.
    torch.manual_seed(42)
    model = getattr(hf, f"AutoModel{auto}").from_pretrained(path, **head)
    saved = (
        ["classifier"]
        if base == "vit"
        else ["classification_head"] * (base == "t5" and bool(labels))
    )
    config = peft.LoraConfig(
        target_modules=targets, task_type=task_type, modules_to_save=saved or None
    )
    model = nudged(peft.get_peft_model(model, config))
    model.save_pretrained(folder := suite / "out")
    if labels == 6:
        edit_config(folder, modules_to_save=None)
    (folder / "prompts.json").write_text('{"short": ["Hi there!"]}')
    experiment = load_one(quick(folder, prompts_file="prompts.json", max_new_tokens=2))
    assert experiment.settings.task == task
    assert f'The task is taken to be "{task}", since' in experiment.warnings[0]
    with set_up(experiment, ignore) as bench:
        example = bench.workload.evaluation_inputs(bench.requests)[0]
        ours = bench.workload.predict(bench.subject.model, example)
        assert torch.allclose(ours, bench.workload.predict(model, example), atol=1e-5)
        assert not torch.allclose(ours, bench.workload.predict(bench.arms[0].model, example))
    assert ours.shape[-1] == labels or not labels


def test_a_task_that_is_set_is_kept_and_the_error_names_the_right_one(experiment, models):
    for task in ("seq2seq", "text-generation"):
        with pytest.raises(InputError, match='set task to "speech-to-text"'):
            run_here(experiment(model=models / "whisper", task=task))
