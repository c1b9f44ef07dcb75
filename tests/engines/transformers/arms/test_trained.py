import hashlib
import json
import pickle
import shutil

import peft
import pytest
import torch
from checkpoints import edit_config, save_adapter
from fake_hub import QuietHandler, serving_as_the_hub
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from support import IDS, QUICK, logits_by_arm, run_here, screen_of
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from adapterbench.errors import InputError
from adapterbench.experiment.loading import load_one
from adapterbench.settings.layers import parse_assignments
from benchmarks.small_model import save_small_model

WEIGHTS = "adapter_model.safetensors"


def lora_on(base, **options):
    options = {"target_modules": ["q_proj"], "task_type": "CAUSAL_LM"} | options
    model = get_peft_model(base, LoraConfig(**options)).eval()
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "modules_to_save" in name:
            parameter.data.normal_()
    return model


def without_model_id(folder):
    params = json.loads((folder / "benchmark_params.json").read_text())
    del params["model_id"]
    (folder / "benchmark_params.json").write_text(json.dumps(params))
    return folder


@pytest.fixture
def trained(experiment, tiny_model):
    """A folder as `save_pretrained` leaves it, and the logits of the model that was saved."""
    folder, model = experiment(), lora_on(AutoModelForCausalLM.from_pretrained(tiny_model))
    model.save_pretrained(folder)
    return without_model_id(folder), model(torch.tensor([IDS])).logits[0]


@pytest.mark.parametrize("pickled", [False, True])
def test_trained_weights_run_on_their_own_base(trained, pickled):
    folder, expected = trained
    if pickled:
        torch.save(load_file(folder / WEIGHTS), folder / "adapter_model.bin")
        (folder / WEIGHTS).unlink()
    assert torch.allclose(logits_by_arm(folder)["adapter"], expected, atol=1e-5)
    meta = run_here(folder).meta_info
    assert meta.adapter_weights == "trained"
    assert meta.adapted_modules == [f"model.layers.{n}.self_attn.q_proj" for n in (0, 1)]


def test_a_named_base_replaces_the_trained_one_and_its_revision(trained):
    file = trained[0] / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"revision": "theirs"}))
    assert load_one(trained[0]).settings.revision == "theirs"
    settings = load_one(trained[0], parse_assignments(["model_id=owner/other"])).settings
    assert (settings.model_id, settings.revision) == ("owner/other", None)


def test_a_trainer_checkpoint_runs_as_it_is(tiny_model, suite, cli):
    arguments = TrainingArguments("out", max_steps=1, save_steps=1, report_to=[], use_cpu=True)
    Trainer(
        lora_on(AutoModelForCausalLM.from_pretrained(tiny_model)),
        arguments,
        train_dataset=[{"input_ids": IDS, "labels": IDS}],
        processing_class=AutoTokenizer.from_pretrained(tiny_model, pad_token="<end>"),
    ).train()
    run = cli("out/checkpoint-1", "--set", "num_inference_runs=1", "--set", "max_new_tokens=2")
    assert run.code == 0, run.err
    assert "trained weights" in run.out


@pytest.mark.parametrize(
    "options",
    [
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["lm_head", "embed_tokens"]},
        {"trainable_token_indices": [257]},
        {},
    ],
)
def test_a_grown_vocabulary_is_sized_from_the_checkpoint(experiment, tmp_path, options):
    source = save_small_model(tmp_path / "untied", num_hidden_layers=2, tie_word_embeddings=False)
    base, tokenizer = (c.from_pretrained(source) for c in (AutoModelForCausalLM, AutoTokenizer))
    tokenizer.add_tokens(["<new>"])
    base.resize_token_embeddings(260)
    folder = experiment(model=source, prompts={"short": ["<new>a"]})
    model = lora_on(base, **options)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    logits = logits_by_arm(folder)
    assert {own.shape[1] for own in logits.values()} == {260}
    assert torch.allclose(logits["adapter"], model(torch.tensor([IDS])).logits[0], atol=1e-4)
    result = run_here(folder)
    assert "260 tokens" in result.run_info.warnings[0]
    assert result.generation_info.by_category["short"].samples[0].prompt_tokens == 2


def test_prompt_weights_for_another_model_are_a_mismatch(experiment, tmp_path):
    other = AutoModelForCausalLM.from_pretrained(save_small_model(tmp_path / "o", hidden_size=48))
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    get_peft_model(other, config).save_pretrained(folder := experiment())
    with pytest.raises(InputError, match=r"token_dim=48.* another model.* Set model_id"):
        run_here(folder)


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
    file = trained[0] / WEIGHTS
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


def test_weights_saved_before_training_get_a_warning(trained):
    file = trained[0] / WEIGHTS
    save_file({key: torch.zeros_like(tensor) for key, tensor in load_file(file).items()}, file)
    assert "leave the output unchanged" in run_here(trained[0]).run_info.warnings[0]


def test_misnamed_weights_are_not_ignored(trained):
    (trained[0] / WEIGHTS).rename(trained[0] / "adapter_model (1).safetensors")
    with pytest.raises(InputError, match=f"would be ignored. Rename them to {WEIGHTS}"):
        load_one(trained[0])


def test_adapter_id_names_a_folder(trained, experiment, tmp_path):
    folder = without_model_id(experiment(name="mine/by-id", adapter_id="experiments/lora/tiny"))
    assert "adapter_id replaces" in run_here(folder).run_info.warnings[0]
    (folder / "adapter_config.json").unlink()
    assert torch.allclose(logits_by_arm(folder)["adapter"], trained[1], atol=1e-5)
    outside = shutil.copytree(trained[0], tmp_path / "outside")
    assert load_one(folder, parse_assignments([f"adapter_id={outside}"])).adapter.weights
    with pytest.raises(InputError, match=r"adapter_id: .* outside the suite"):
        load_one(experiment(name="mine/out", adapter_id=str(outside)))


@pytest.fixture
def hub(trained, tmp_path, monkeypatch):
    """A hub on this machine, where "owner/lora" is the trained folder."""

    limited = []

    class Files(QuietHandler):
        def do_HEAD(self):
            file, known = trained[0] / self.path.rpartition("/")[2], "/owner/lora/" in self.path
            body = file.read_bytes() if known and file.is_file() else b""
            if "/unsloth/" in self.path:
                body, known = b"", False
            self.send_response(429 if file.name in limited else 200 if body else 404)
            if not body and file.name not in limited:
                self.send_header("X-Error-Code", "EntryNotFound" if known else "RepoNotFound")
            self.send_header("X-Repo-Commit", "c" * 40)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with serving_as_the_hub(Files, monkeypatch, tmp_path / "cache"):
        yield limited


def test_a_revision_that_the_hub_lacks_gives_way_to_the_default(hub, trained, tiny_model):
    shutil.copy(tiny_model / "config.json", trained[0])
    edit_config(trained[0], base_model_name_or_path="owner/lora", revision="unsloth")
    found = load_one(trained[0])
    assert found.settings.revision is None
    assert 'owner/lora has no "unsloth", so its default revision is used' in found.warnings[0]
    edit_config(trained[0], revision="v2")
    found = load_one(trained[0])
    assert (found.settings.revision, list(found.warnings)) == ("v2", [])


def test_a_rate_limit_on_the_tokenizer_is_not_its_absence(hub, experiment, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    hub.append("tokenizer_config.json")
    with pytest.raises(InputError, match="the hub limits your requests"):
        load_one(experiment(name="mine/hub", adapter_id="owner/lora"))


def test_adapter_id_names_a_hub_adapter(hub, experiment, cli):
    folder = without_model_id(experiment(name="mine/hub", adapter_id="owner/lora"))
    meta = cli(folder, "--json").json()["results"][0]["meta_info"]
    assert (meta["adapter_weights"], meta["adapter_revision"]) == ("trained", "c" * 40)


@pytest.mark.parametrize("setting", ["adapter_id", "dataset"])
def test_what_the_hub_lacks_is_one_message(hub, experiment, spawn, setting):
    run = spawn(experiment(name="mine/hub"), "--set", f"{setting}=owner/none")
    err = run.communicate()[1]
    assert (run.returncode, err.count("\n")) == (2, 1), err
    assert '"owner/none" is no local' in err


def test_check_leaves_a_hub_adapters_weights_on_the_hub(hub, experiment, cli, tmp_path):
    run = cli("check", without_model_id(experiment(name="mine/hub", adapter_id="owner/lora")))
    assert (run.code, "0 errors" in run.out) == (0, True), run.out + run.err
    fetched = {file.name for file in tmp_path.glob("**/snapshots/*/*")}
    assert fetched == {"adapter_config.json"}


def test_compare_takes_a_hub_adapter_beside_a_folder(hub, trained, cli):
    same_work = [f"--set={key}={value}" for key, value in QUICK.items()]
    prompts = f"--set=prompts_file={trained[0] / 'prompts.json'}"
    run = cli("compare", trained[0], "owner/lora", *same_work, prompts, "--json")
    local, fetched = run.json()["candidates"]
    assert (fetched["name"], fetched["adapter_size_mb"]) == (
        "owner/lora",
        local["adapter_size_mb"],
    )


def test_an_adapter_beside_the_base_stays_out_of_it(trained, tiny_model, tmp_path, experiment):
    both = shutil.copytree(tiny_model, tmp_path / "both")
    for name in (WEIGHTS, "adapter_config.json"):
        shutil.copy(trained[0] / name, both)
    logits = logits_by_arm(
        experiment(name="lora/id", model=both, adapter_id="experiments/lora/tiny")
    )
    clean = AutoModelForCausalLM.from_pretrained(tiny_model)(torch.tensor([IDS])).logits[0]
    assert torch.equal(logits["base"], clean)
    assert torch.allclose(logits["adapter"], trained[1], atol=1e-5)


def test_two_target_parameters_of_one_module_both_count(experiment, tiny_model, tmp_path):
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    shape = {
        "hidden_size": 32,
        "moe_intermediate_size": 16,
        "num_hidden_layers": 1,
        "vocab_size": 257,
    }
    config = Qwen3MoeConfig(
        **shape, num_attention_heads=2, num_key_value_heads=2, num_experts=4, num_experts_per_tok=2
    )
    base = Qwen3MoeForCausalLM(config)
    base.save_pretrained(source := shutil.copytree(tiny_model, tmp_path / "experts"))
    fused = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    lora_on(base, target_parameters=fused).save_pretrained(folder := experiment(model=source))
    meta, saved = run_here(folder).meta_info, load_file(folder / WEIGHTS).values()
    assert meta.model_size.adapter_bytes == sum(tensor.nbytes for tensor in saved)
    added = meta.parameters.total_params - meta.parameters.base_params
    assert added == sum(tensor.numel() for tensor in saved)


def test_an_alpha_of_zero_and_another_rank_are_named_as_the_cause(experiment, tiny_model, cli):
    folder = save_adapter(experiment(), tiny_model, peft.LoraConfig())
    assert (
        "lora_alpha is 0, which switches them off" in cli(folder, "--set=adapter.lora_alpha=0").said
    )
    assert "adapter.r: the trained weights have rank 8" in cli(folder, "--set=adapter.r=4").err


def test_a_merge_that_changes_the_output_says_that_first(experiment, tiny_model, cli, suite):
    folder = save_adapter(experiment(use_4bit=True), tiny_model, peft.LoraConfig())
    lines = screen_of(run_here(folder)).splitlines()
    assert next(line for line in lines if line.startswith("Merged")).startswith(
        "Merged, its output changes"
    )
