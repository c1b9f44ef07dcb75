import json
import shutil
import subprocess
import sys

import pytest
from fake_hub import QuietHandler, serving_as_the_hub
from support import ROOT, run_here

from adapterbench.errors import InputError
from benchmarks.small_model import LORA, PREFIX

PARAMS, ADAPTER, PROMPTS = "benchmark_params.json", "adapter_config.json", "prompts.json"
BY_CATEGORY = "category_generation_params"

FROM_THE_FILES_ALONE = [
    (PARAMS, '{\n"seed": 1\n"dtype": "auto"}', ["line 3, column 1"]),
    (PARAMS, "{'seed': 1}", ["line 1", "double quotes"]),
    (PARAMS, '{"seed": 1,\n"seed": 2}', ["line 1 and 2", "seed: given twice"]),
    (PARAMS, '{"time_budget_s": NaN}', ["NaN is not a finite"]),
    (PARAMS, '{"seed": ' + "9" * 5000 + "}", ["too many digits"]),
    (PARAMS, "", ["empty"]),
    (PARAMS, "[1]", ["expected an object"]),
    (PARAMS, b'{"_": "caf\xe9"}', ["UTF-8"]),
    (PARAMS, "[" * 100_000, ["limit of 32 levels"]),
    (PARAMS, " " * (2**22 + 1), ["limit of 4 MiB"]),
    (PARAMS, {"max_new_token": 3}, ["max_new_token: unknown key", '"max_new_tokens"']),
    (PARAMS, {"self": 3}, ["self: unknown key"]),
    (PARAMS, {"trust_remote_code": True}, ["trust_remote_code: unknown key"]),
    (PARAMS, {"seed": "1"}, ['seed: "1"', "integer"]),
    (PARAMS, {"num_inference_runs": True}, ["num_inference_runs: true"]),
    (PARAMS, {"num_inference_runs": 0}, ["num_inference_runs: 0", "equal to 1"]),
    (PARAMS, {"dtype": "int3"}, ["dtype", '"bfloat16"']),
    (PARAMS, {"device": "gpu"}, ["device", "cuda"]),
    (PARAMS, {"arms": ["base"]}, ["arms", "add a model"]),
    (PARAMS, {"arms": ["unquantized"]}, ["needs use_4bit"]),
    (PARAMS, {"use_4bit": True, "use_8bit": True}, ["use_4bit, use_8bit", "Turn one"]),
    (PARAMS, {"precision_pct": 1, "time_budget_s": None}, ["Set time_budget_s"]),
    (PARAMS, {BY_CATEGORY: {"shrt": {}}}, ["shrt", '"short"']),
    (PARAMS, {BY_CATEGORY: {"short": {"num_beam": 2}}}, ["short.num_beam", '"num_beams"']),
    (PARAMS, {BY_CATEGORY: {"short": {"custom_generate": "a/b"}}}, ["unknown key"]),
    (PARAMS, {BY_CATEGORY: {"short": 5}}, ["should be an object"]),
    (PARAMS, {"prompts_file": "none.json"}, ["prompts_file", "no such file"]),
    (PARAMS, {"prompts_file": "../../../../x.json"}, ["prompts_file", "outside the suite"]),
    (PARAMS, {"model_id": "./no/such/folder"}, ["model_id", "neither a folder nor a hub id"]),
    (PROMPTS, {}, ["no prompts"]),
    (PROMPTS, {"short": []}, ["short", "one or more prompts"]),
    (PROMPTS, {"short": ["a", " "]}, ["short: prompt 2 is empty"]),
    (PROMPTS, {"short": [1]}, ["prompt 1", "not text"]),
    (PROMPTS, {"short": ["\ud800"]}, ["surrogate"]),
    (PROMPTS, {"short": ["a"] * 10_001}, ["limit of 10,000"]),
    (ADAPTER, {"r": 8}, ["peft_type: missing"]),
    (ADAPTER, {"peft_type": "LORAA"}, ["peft_type", '"LORA"']),
    (ADAPTER, {"peft_type": "dora"}, ["use_dora"]),
    (ADAPTER, {"fine_tune_type": "lora", "lora_parameters": {}}, ["MLX"]),
    (ADAPTER, LORA | {"r": 0}, ["r: 0"]),
    (ADAPTER, LORA | {"r": 10**30}, ["r: 1000", "from 1 to"]),
    (ADAPTER, LORA | {"target_modules": "a{4294967296}"}, ["too large", "target_modules"]),
    (ADAPTER, LORA | {"rank_pattern": {"(" * 1000 + ")" * 1000: 2}}, ["rank_pattern", "regex"]),
    (ADAPTER, {"peft_type": "XLORA", "adapters": {"a": "x" * 300}}, ["adapters.a"]),
    (ADAPTER, LORA | {"lora_dropout": 5}, ["lora_dropout: 5", "0 to 1"]),
    (ADAPTER, LORA | {"rank_pattern": [4]}, ["rank_pattern: [4]"]),
    (ADAPTER, {"peft_type": "P_TUNING"}, ["num_virtual_tokens: missing"]),
    (ADAPTER, LORA | {"target_modules": [".*q_proj"]}, ["target_modules", "plain string"]),
    (ADAPTER, LORA | {"target_modules": "(q"}, ["not a valid regex"]),
    (ADAPTER, LORA | {"megatron_config": {"a": 1}, "megatron_core": "x"}, ["may not"]),
]


@pytest.mark.parametrize(
    ("file", "content", "words"), FROM_THE_FILES_ALONE, ids=[c[2][0] for c in FROM_THE_FILES_ALONE]
)
def test_a_bad_file_is_one_message(experiment, cli, suite, file, content, words):
    folder = experiment()
    content = json.dumps(content) if isinstance(content, dict) else content
    (folder / file).write_bytes(content.encode() if isinstance(content, str) else content)
    run = cli(folder)
    assert (run.code, run.out, run.err.count("\n")) == (2, "", 1)
    for word in [f"experiments/lora/tiny/{file}", *words]:
        assert word in run.err
    assert not list(suite.glob("*results"))


def test_a_missing_folder(experiment, cli):
    experiment()
    run = cli("experiments/lora/tini", "--json")
    assert run.code == 2
    assert run.json() == {"error": 'experiments/lora/tini: no such folder. Did you mean "tiny"?'}


def test_the_layer_at_fault_is_named(experiment, cli):
    folder = experiment(use_4bit=True)
    assert cli(folder, "--set", "seed=-1").err.startswith("Error: --set: seed: -1")
    assert f"{PARAMS} and --set: use_4bit" in cli(folder, "--set", "use_8bit=true").err
    assert "KEY=VALUE" in cli(folder, "--set", "seed").err


def test_a_misnamed_settings_file_is_not_ignored(experiment, cli):
    folder = experiment()
    (folder / PARAMS).rename(folder / "benchmark_param.json")
    assert f"Rename it to {PARAMS}" in cli(folder).err


@pytest.mark.parametrize("file", [PROMPTS, ADAPTER, PARAMS])
def test_a_link_may_not_lead_out_of_the_suite(experiment, cli, tmp_path, file):
    folder = experiment()
    (folder / file).symlink_to((folder / file).rename(tmp_path / file))
    assert "outside the suite" in cli(folder).err


@pytest.mark.parametrize(
    ("arguments", "code"),
    [(["--help"], 0), (["calibrate", "--help"], 0), (["experiments", "--set", "seed=x"], 2)],
)
def test_help_and_bad_files_need_no_torch(experiment, arguments, code):
    experiment()
    command = [sys.executable, "-X", "importtime", ROOT / "run.py", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == code
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "peft"}


@pytest.mark.parametrize(
    ("adapter", "params", "message"),
    [
        (LORA | {"target_modules": ["q_proj", "v_prj"]}, {}, '"v_prj" matches no.*"v_proj"'),
        (LORA | {"target_parameters": ["q_prj.weight"]}, {}, 'no parameter.*"q_proj.weight"'),
        (LORA | {"target_modules": ["mlp"]}, {}, "target_modules: .* cannot adapt a LlamaMLP"),
        (LORA, {"attn_implementation": "flash_attention_2"}, "attn_implementation: .* needs a GPU"),
        (LORA | {"use_dora": "false"}, {}, "use_dora: .* true or false"),
        (LORA | {"lora_alpha": "16"}, {}, "lora_alpha: .* a number"),
        (LORA | {"task_type": "SEQ_CLS"}, {"task": "text-generation"}, "task_type: .*CAUSAL_LM"),
        (LORA | {"init_lora_weights": "corda"}, {}, "init_lora_weights: .*training data"),
        (LORA | {"layers_to_transform": [99]}, {}, "layers_to_transform"),
        (PREFIX | {"num_virtual_tokens": 300}, {}, "num_virtual_tokens: .*context of 256"),
        (LORA, {"max_new_tokens": 256}, f"{PARAMS}: max_new_tokens: .*context of 256"),
        (LORA, {"device": "cuda:99"}, f"{PARAMS}: device: "),
    ],
)
def test_what_only_the_model_reveals(experiment, adapter, params, message):
    with pytest.raises(InputError, match=message):
        run_here(experiment(adapter, **params))


class Hub(QuietHandler):
    def do_HEAD(self):
        gated = "gated" in self.path
        self.send_response(403 if gated else 404)
        self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD


@pytest.mark.parametrize(("name", "fix"), [("gated", "Accept its terms"), ("none", "spelling")])
def test_a_model_that_the_hub_refuses(experiment, cli, monkeypatch, tmp_path, name, fix):
    with serving_as_the_hub(Hub, monkeypatch, tmp_path / "hub"):
        run = cli(experiment(model=f"owner/{name}"))
    assert run.code == 2
    assert f'{PARAMS}: model_id: "owner/{name}"' in run.err
    assert fix in run.err
    assert "Traceback" not in run.err


def test_types_are_checked_where_a_hint_does_not_resolve(experiment, monkeypatch):
    from peft import LoraConfig

    monkeypatch.setitem(LoraConfig.__annotations__, "r", "NoSuchType")
    with pytest.raises(InputError, match=r"use_dora: .* true or false"):
        run_here(experiment(LORA | {"use_dora": "false"}))


@pytest.mark.parametrize("name", ["chat_template.jinja", "additional_chat_templates/default.jinja"])
@pytest.mark.parametrize("part", ["base", "."])
def test_a_base_or_tokenizer_in_the_folder_may_not_link_out(
    experiment, cli, tiny_model, tmp_path, name, part
):
    folder = experiment(model="base", chat_template=True)
    shutil.copytree(tiny_model, folder / "base")
    (tmp_path / "secret").write_text("outside")
    (link := folder / part / name).parent.mkdir(exist_ok=True)
    link.symlink_to(tmp_path / "secret")
    run = cli(folder)
    assert (run.code, f"{name}: leads outside the suite" in run.err) == (2, True)


@pytest.mark.parametrize("name", ["results", "temporary_results", "cancelled_results"])
def test_an_inner_suite_may_not_link_its_results_out(
    experiment, repository, cli, suite, tmp_path, name
):
    folder = experiment(name="theirs/experiments/lora/a")
    (victim := tmp_path / "outside/lora--a.json").parent.mkdir()
    victim.write_text("mine")
    (suite / "experiments/theirs" / name).symlink_to(victim.parent)
    repository()
    run = cli(folder)
    assert (run.code, f"{name}: leads outside the suite" in run.err) == (2, True)
    assert [file.read_text() for file in victim.parent.iterdir()] == ["mine"]


def test_a_budget_past_the_timeout_is_said_before_the_run(experiment, cli):
    run = cli(experiment(time_budget_s=5000))
    assert "time_budget_s=5000 is not below timeout_s=3600" in run.err.splitlines()[0]
