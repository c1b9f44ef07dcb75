import json
import shutil
from pathlib import Path

import jsonschema
import pytest
from support import ROOT, git, job_of, result_from, result_of

from adapterbench.commands.check.freshness import folded
from adapterbench.engines.transformers.dry_run import validate_all
from adapterbench.experiment.loading import load_one
from adapterbench.experiment.methods import known_methods
from adapterbench.schema.events import Measurements
from adapterbench.settings.layers import parse_assignments
from benchmarks.small_model import LORA
from schemas.generate import files


def test_all_problems_are_listed_at_once(experiment, cli, suite, tiny_model):
    weightless = shutil.copytree(
        tiny_model, suite / "model", ignore=lambda *_: ["model.safetensors"]
    )
    typos = {"target_modules": ["q_prj", "v_proj", "k_prj"], "use_dora": "no"}
    experiment(LORA | typos, "lora/typos", weightless, sed=1, batch_size=0)
    experiment(
        LORA | {"r": -1, "rank_pattern": {"(": 2}}, "lora/files", weightless, prompts={"a": []}
    )
    experiment({"peft_type": "VBLORA", "vector_length": 7}, "vblora/shape", weightless)
    experiment(LORA, "lora/long", weightless, max_new_tokens=999)
    experiment(LORA, "lora/a-b", weightless)
    experiment(LORA | {"r": 2}, "lora/a/b", weightless)
    same = {"target_modules": ["v_proj", "q_proj"], "lora_alpha": 16, "peft_type": "lora"}
    experiment(same, "lora/copy", weightless)
    experiment(LORA | {"init_lora_weights": "pissa"}, "pissa/fine", weightless)
    (suite / "experiments/lora/stray").mkdir()
    (suite / "experiments/lora/stray/adapter-config.json").write_text("{}")
    run = cli("check", "--json")
    errors = run.json()["errors"]
    expected = [
        *('"q_prj" matches no', '"k_prj" matches no', "use_dora", "sed: unknown", "batch_size: 0"),
        *("r: -1", "not a valid regex", "a: [] is not valid", "vector_length: 7", "no room"),
        *("both be named lora--a-b", "lora/copy: measures the same as experiments/lora/a-b"),
    ]
    assert [words for words in expected if not any(words in error for error in errors)] == []
    assert (run.code, len(errors)) == (2, len(expected)), errors
    assert any("adapter-config.json" in warning for warning in run.json()["warnings"])
    assert not list(suite.glob("*results"))


def test_missing_stale_and_orphaned_results_only_warn(experiment, cli, suite, recordings):
    usual = load_one(experiment(name="lora/fresh"))
    events = recordings.events(job_of(usual), usual)
    for seed, name in enumerate(("fresh", "settings", "adapter", "damaged", "orphan")):
        result = result_from(load_one(experiment(name=f"lora/{name}", seed=seed)), events)
        result.save(f"results/lora--{name}.json")
    experiment(name="lora/settings", seed=11)
    experiment(LORA | {"r": 2}, name="lora/adapter", seed=2)
    experiment(name="lora/missing")
    (suite / "results/lora--damaged.json").write_text("{")
    shutil.rmtree(suite / "experiments/lora/orphan")
    run = cli("check")
    assert (run.code, run.out.splitlines()[-1]) == (
        0,
        "Checked 5 experiments: 0 errors, 5 warnings.",
    )
    for words in ("seed was 1 and is 11", "config has changed", "orphaned", "no result"):
        assert words in run.out
    assert "0 warnings" in cli("check", "experiments/lora/fresh").out


def test_a_new_folder_is_compared_with_those_that_were_not_named(
    experiment, cli, repository, suite
):
    experiment(name="lora/z")
    experiment(name="lora/broken", sed=1)
    repository()
    git(suite, "switch", "-c", "work")
    experiment(name="lora/a")
    found = cli("check", "--changed", "main", "--json").json()
    assert found["checked"] == ["experiments/lora/a"]
    assert [e.partition(". ")[0] for e in found["errors"]] == [
        "experiments/lora/a: measures the same as experiments/lora/z"
    ]


def test_a_method_that_needs_real_weights_is_checked_as_far_as_it_can_be(experiment, cli):
    experiment({"peft_type": "SHIRA"}, "shira/fine")
    experiment({"peft_type": "SHIRA", "target_modules": ["typo"]}, "shira/typo")
    found = cli("check", "--json").json()
    assert (found["not_built"], len(found["errors"])) == (["experiments/shira/fine"], 1)


def test_new(cli, suite, tiny_model):
    (suite / "default_benchmark_params.json").write_text(json.dumps({"model_id": str(tiny_model)}))
    assert cli("new", "lora/llama-r16", "r=16").code == 0
    folder = suite / "experiments/lora/llama-r16"
    assert [file.name for file in folder.iterdir()] == ["adapter_config.json"]
    assert load_one(folder).adapter.config == {"peft_type": "LORA", "r": 16}
    run = cli("new", "experiments/lora/llama-r16", "r=2")
    assert (run.code, "exists already" in run.err) == (2, True)
    assert load_one(folder).adapter.config["r"] == 16

    shutil.copytree(ROOT / "schemas", suite / "schemas")
    run = cli("new", "dora/x", 'target_modules=["k_proj"]', "batch_size=2", "adapter.r=4", "--json")
    own = load_one(run.json()["folder"])
    assert (own.settings.batch_size, own.adapter.config["use_dora"]) == (2, True)
    params = suite / run.json()["files"][1]
    assert (params.parent / json.loads(params.read_text())["$schema"]).is_file()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["lroa/a"], 'Did you mean "lora"'),
        (["lora"], "METHOD/NAME"),
        (["lora/../../a"], "METHOD/NAME"),
        (["/lora/a"], "METHOD/NAME"),
        (["lora/a", "r"], "KEY=VALUE"),
        (["lora/a", "r=0"], "r: 0 is not valid"),
        (["lora/a", "lora_alfa=2"], 'Did you mean "lora_alpha"'),
        (["lora/a", "batchsize=2"], 'Did you mean "batch_size"'),
        (["lora/a", 'target_modules=["q_prj"]'], 'Did you mean "q_proj"'),
    ],
)
def test_new_leaves_nothing_behind_for_bad_input(cli, suite, tiny_model, arguments, message):
    run = cli("new", *arguments, f"model_id={tiny_model}")
    assert (run.code, message in run.err) == (2, True), run.err
    assert list(suite.iterdir()) == []


def test_new_knows_every_method(suite):
    from transformers import LlamaConfig

    from adapterbench.commands.check.checker import Checker
    from adapterbench.commands.new.command import create
    from adapterbench.schema.events import ValidationResult

    class Later(Checker):
        def validate(self, experiments):
            return [ValidationResult(base_loaded=True)]

    LlamaConfig(hidden_size=576, num_attention_heads=9, num_hidden_layers=2).save_pretrained("base")
    (suite / "default_benchmark_params.json").write_text(
        '{"model_id": "base", "random_weights": true}'
    )
    made = [create(f"{method.lower()}/a", [], Later()).folder for method in known_methods()]
    validations = []
    validate_all([load_one(folder) for folder in made], validations.append)
    assert [validation.errors for validation in validations] == [[]] * len(known_methods())


def test_an_unknown_adapter_field_on_the_command_line_is_an_error(experiment):
    validations = []
    validate_all(
        [load_one(experiment(), parse_assignments(["adapter.rank=4"]))], validations.append
    )
    assert validations[0].errors[0].startswith("--set: adapter.rank: LORA has no such field.")


def test_the_schemas_are_up_to_date_and_fit_the_files():
    assert {path: path.read_text() for path in files()} == files(), "Run `make schemas`."
    settings, result = (jsonschema.Draft202012Validator(json.loads(t)) for t in files().values())
    for validator, patterns in (
        (settings, ["default_*.json", "experiments/*/*/bench*.json", "tests/**/bench*.json"]),
        (result, ["results/lora*.json", "tests/fixtures/*/result.json"]),
    ):
        validator.check_schema(validator.schema)
        for file in (file for pattern in patterns for file in ROOT.glob(pattern)):
            validator.validate(json.loads(file.read_text()))
    assert settings.is_valid({"_note": 1, "dataset": "a.csv"})
    for bad in ({"sed": 1}, {"batch_size": 0}, {"dtype": "int3"}, {"max_new_tokens": 10**6}):
        assert not settings.is_valid(bad), bad


def test_new_from_a_checkpoint(cli, suite, tiny_model):
    from checkpoints import save_adapter
    from peft import LoraConfig

    source = save_adapter("out/checkpoint-5", tiny_model, LoraConfig())
    (source / "optimizer.pt").write_text("large")
    made = cli("new", "lora/mine", "--from", source, "batch_size=2", "--json").json()
    assert [Path(file).name for file in made["files"]] == [
        "adapter_config.json",
        "adapter_model.safetensors",
        "benchmark_params.json",
    ]
    assert (
        load_one(made["folder"]).adapter.weights.read_bytes()
        == (source / "adapter_model.safetensors").read_bytes()
    )

    made = cli("new", "dora/mine", "--from", source, "--json").json()
    changed = load_one(made["folder"])
    assert (changed.adapter.weights, changed.adapter.config["use_dora"]) == (None, True)
    assert (changed.model, "left behind" in made["warnings"][0]) == (str(tiny_model), True)
    assert "that is a LORA adapter" in cli("new", "ia3/mine", "--from", source).err
    assert not (suite / "experiments/ia3").exists()


def test_new_from_an_experiment_finds_the_same_files(cli, experiment, suite, tmp_path):
    source = experiment(batch_size=3)
    assert cli("new", "lora/r2", "--from", source, "r=2").code == 0
    made = load_one("experiments/lora/r2")
    assert (made.prompts, made.settings.batch_size) == (load_one(source).prompts, 3)
    assert made.adapter.config == LORA | {"r": 2}

    (suite / "experiments/lora/shared.json").write_text('{"a": ["Shared"]}')
    source = experiment(prompts_file="../shared.json")
    assert cli("new", "mine/deep/er", "--from", source).code == 0
    assert load_one("experiments/mine/deep/er").prompts == {"a": ["Shared"]}
    (source / "notes").mkdir()
    (source / "notes/link").symlink_to(secret := tmp_path / "secret")
    secret.write_text("outside")
    assert "leads outside the suite" in cli("new", "lora/linked", "--from", source).err


def test_one_reason_for_many_stale_results_is_said_once(experiment, cli):
    for seed in range(4):
        result = result_of(load_one(experiment(name=f"lora/{seed}", seed=seed)), Measurements())
        result.meta_info.package_info["peft-version"] = "0.1"
        result.save(f"results/lora--{seed}.json")
    [warning] = cli("check", "--json").json()["warnings"]
    assert warning.startswith("4 results are stale: peft was 0.1 and is")


def test_a_warning_of_many_folders_is_said_once():
    lines = [f"experiments/lora/{name}: It has no tokenizer." for name in "abcd"]
    assert folded([*lines, "x: Other."]) == ["x: Other.", f"{lines[0]} So it is for 3 more."]
