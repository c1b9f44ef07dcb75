import json
import os
import shutil
import sys
from unittest.mock import patch

import pytest
import torch
from peft import PeftModel, PeftType
from support import IDS, ROOT, ignore, logits_by_arm, logits_on, run_here
from transformers import AutoModelForCausalLM

from adapterbench.answers.questions import Question
from adapterbench.engines.transformers.arms import methods
from adapterbench.engines.transformers.passes.bench import set_up
from adapterbench.errors import InputError
from adapterbench.experiment.loading import load_one
from adapterbench.experiment.suite import experiment_name
from benchmarks.harness import shipped_text_generation
from benchmarks.methods import save_changed
from benchmarks.small_model import LORA, PREFIX

SHIPPED = shipped_text_generation()
each_shipped = pytest.mark.parametrize("folder", SHIPPED, ids=experiment_name)
NO_MERGE = {"ADAPTION_PROMPT", "BEFT", "LILY", "POLY", "SHADOW", "XLORA"}
XLORA = {"peft_type": "XLORA"}


def config_of(folder):
    config = json.loads((folder / "adapter_config.json").read_text())
    return config | {"adapter_layers": 2} if "adapter_layers" in config else config


def test_every_method_has_an_experiment():
    assert {load_one(folder).adapter.config["peft_type"] for folder in SHIPPED} == set(PeftType)


def test_the_docs_list_every_experiment():
    table = (ROOT / "docs" / "reference" / "methods.md").read_text()
    assert [f for f in SHIPPED if f"`{f.parent.name}/{f.name}`" not in table] == []


@pytest.mark.slow
@each_shipped
def test_a_shipped_adapter_runs_sliced_in_batches_with_beams(experiment, finely_sliced, folder):
    config = config_of(folder)
    options = {"prompts": {"short": ["Hi", "Go on"]}, "num_inference_runs": 1, "max_new_tokens": 2}
    result = run_here(experiment(config, batch_size=2, num_beams=2, **options))
    arms, adds_tokens = result.generation_info.arms, "num_virtual_tokens" in config
    assert arms["adapter"].total_time > 0
    assert bool(arms["merged"].skipped) is (adds_tokens or config["peft_type"] in NO_MERGE)
    assert result.meta_info.parameters.trainable_params > 0
    assert bool(result.meta_info.adapted_modules) is not adds_tokens
    assert result.generation_info.quality["adapter"].perplexity > 1


# X-LoRA's experts are saved apart, and have a test of their own.
@pytest.mark.slow
@pytest.mark.parametrize(
    "folder", [f for f in SHIPPED if f.parent.name != "xlora"], ids=experiment_name
)
def test_saved_weights_give_pefts_own_output_and_leave_the_base_alone(
    experiment, tiny_model, folder
):
    save_changed(own := experiment(config_of(folder)))
    ids, question = torch.tensor([IDS]), Question(0, "", IDS[:5], IDS[:5], IDS[5:])
    with set_up(load_one(own), ignore) as bench:
        logits = logits_on(bench)
        [answer] = bench.workload.answer_logits(bench.subject.model, [question])
    base = AutoModelForCausalLM.from_pretrained(tiny_model)
    assert torch.equal(logits["base"], base(ids).logits[0])
    # BOFT would leave CXX=gcc behind.
    with patch.dict(os.environ):
        peft = PeftModel.from_pretrained(base, own).eval()
    expected = peft(input_ids=ids, **methods.call_arguments(peft, ids)).logits[0, -len(IDS) :]
    assert not torch.allclose(expected, logits["base"], atol=1e-4)
    assert torch.allclose(logits["adapter"], expected, atol=1e-4)
    assert torch.allclose(logits.get("merged", expected), expected, atol=1e-3)
    assert torch.allclose(answer, expected[4:], atol=1e-4)


def test_xlora_takes_trained_experts_from_its_folder(experiment, tmp_path):
    save_changed(expert := experiment(name="lora/expert"))
    folder = experiment(XLORA | {"adapters": {"a": "one", "b": "./two"}})
    for name in ("one", "two"):
        shutil.copytree(expert, folder / name)
    logits = logits_by_arm(folder)
    assert not torch.allclose(logits["adapter"], logits["base"], atol=1e-4)
    save_changed(folder)
    assert run_here(folder).meta_info.adapter_weights == "trained"
    config = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | {"adapters": {"0": "0"}}))
    with pytest.raises(InputError, match="no tensor of a plain LoRA"):
        run_here(folder)
    outside = shutil.copytree(expert, tmp_path / "outside")
    with pytest.raises(InputError, match=r"adapters\.a: leads outside the suite"):
        load_one(experiment(XLORA | {"adapters": {"a": str(outside)}}, name="xlora/out"))
    with pytest.raises(InputError, match=r"adapters\.a: .* not a folder with a trained LoRA"):
        load_one(experiment(XLORA | {"adapters": {"a": "owner/name"}}, name="xlora/hub"))


@pytest.mark.parametrize(
    ("adapter", "message"),
    [
        ({"peft_type": "VBLORA", "vector_length": 48}, "vector_length: 48 .* divisor of 32"),
        ({"peft_type": "C3A"}, "block_size: 256 .* divisor of 32"),
        ({"peft_type": "PSOFT", "r": 40}, "r: 40 .*v_proj.* at most 32"),
        (LORA | {"init_lora_weights": "pissa", "r": 40}, "r: 40 .* at most 32"),
        ({"peft_type": "TRAINABLE_TOKENS", "token_indices": [257]}, "token_indices: 257 .* 256"),
        (LORA | {"r": None}, "r: null is not a number"),
        (LORA | {"init_lora_weights": "olora", "r": 40.0}, "r: 40 .* at most 32"),
        ({"peft_type": "CPT", "cpt_token_ids": [-1]}, "cpt_token_ids: -1"),
        (LORA | {"layers_to_transform": [0, 2]}, "layers_to_transform: 2 .* 0 to 1"),
        (
            {"peft_type": "ADAPTION_PROMPT", "adapter_len": 4, "adapter_layers": 28},
            "adapter_layers: 28 .* at most 2",
        ),
    ],
)
def test_a_size_past_the_base_names_the_field_and_the_limit(experiment, adapter, message):
    with pytest.raises(InputError, match=f"adapter_config.json: {message}"):
        run_here(experiment(adapter))


def test_a_missing_package_names_its_install_command(experiment, monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    with pytest.raises(InputError, match="pip install scikit-learn"):
        run_here(experiment({"peft_type": "ADAMSS", "r": 8}))


@pytest.mark.parametrize(
    ("adapter", "words"),
    [(XLORA, "without a cache"), (LORA | {"alora_invocation_tokens": [5]}, "invocation tokens")],
)
def test_a_method_that_does_other_work_than_asked_is_named(experiment, adapter, words):
    assert words in run_here(experiment(adapter)).run_info.warnings[0]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernel may build")
def test_boft_without_its_kernel_says_so_and_leaves_the_compiler_alone(experiment, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    result = run_here(experiment({"peft_type": "BOFT", "boft_n_butterfly_factor": 2}))
    assert "boft_n_butterfly_factor=1" in result.run_info.warnings[0]
    assert "CXX" not in os.environ


def test_a_setting_that_a_method_cannot_take_is_named(experiment):
    with pytest.raises(InputError, match=r'cannot generate with.*cache_implementation="static"'):
        run_here(experiment(PREFIX, cache_implementation="static"))
