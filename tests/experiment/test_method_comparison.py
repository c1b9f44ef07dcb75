"""A folder laid out as PEFT's comparison of methods is, with made-up figures."""

import csv
import json
from types import SimpleNamespace

import pytest
from made_up_peft import stub
from support import git

from adapterbench.commands.report.published import Joined, Published
from adapterbench.commands.report.published_view import finding
from adapterbench.commands.versions.command import plan
from adapterbench.experiment.loading import load_one
from adapterbench.runner.groups import groups_of
from adapterbench.schema.generation import ArmResult
from adapterbench.schema.result import Result, RunInfo
from benchmarks.small_model import DORA, LORA

BRIEF = ["--set=num_inference_runs=2", "--set=prompt_tokens=8", "--set=max_new_tokens=3"]
ACCURACIES = {"lora/a": 0.4, "lora/fast-lr": 0.5, "dora/a": 0.45, "full/a": 0.6}


def write(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(content))


@pytest.fixture
def theirs(suite, tiny_model, repository):
    base = {"model_id": str(tiny_model), "dtype": "bfloat16", "attn_implementation": None}
    write(suite / "default_training_params.json", base | {"batch_size": 4, "max_steps": 9})
    configs = {"lora/a": LORA, "lora/fast-lr": LORA | {"lora_dropout": 0.1}, "dora/a": DORA}
    for name, config in configs.items():
        write(suite / "experiments" / name / "adapter_config.json", config)
    for name in ("lora/fast-lr", "full/a"):
        write(
            suite / "experiments" / name / "training_params.json", {"optimizer_kwargs": {"lr": 1}}
        )
    for name, accuracy in ACCURACIES.items():
        metrics = [{"step": 1}, {"test accuracy": accuracy, "forgetting": accuracy / 10}]
        result = {
            "run_info": {"experiment_name": name, "train_config": {"model_id": "big/base"}},
            "train_info": {"accelerator_memory_max": 2**31, "metrics": metrics},
        }
        write(suite / "results" / f"{name.replace('/', '--')}.json", result)
    repository()


def test_it_runs_as_it_is_and_the_report_joins_the_two(theirs, cli, suite, tmp_path):
    ran = cli("experiments", *BRIEF, "--set=device=cpu", "--json")
    ours = {each["run_info"]["experiment_name"]: each for each in ran.json()["results"]}
    assert (ran.code, list(ours)) == (0, ["dora--a", "lora--a"])
    assert "fast-lr differs from experiments/lora/a only in its training" in ran.err
    assert ours["lora--a"]["meta_info"]["base_dtypes"] == ["bfloat16"]
    assert ours["lora--a"]["run_info"]["benchmark_config"]["batch_size"] == 1
    assert git(suite, "status", "--porcelain").split() == ["??", "inference_results/"]

    reported = cli("report", "-o", tmp_path / "joined.csv")
    assert "not from their big/base. They are from a CPU" in reported.err
    with (tmp_path / "joined.csv").open() as file:
        rows = {row["experiment_name"]: row for row in csv.DictReader(file)}
    assert {name: float(row["test_accuracy"]) for name, row in rows.items()} == ACCURACIES
    overhead = str(ours["lora--a"]["headline"]["adapter"]["overhead_pct"])
    found = [rows[name]["inference_overhead_pct"] for name in ("lora/a", "lora/fast-lr", "full/a")]
    assert found == [overhead, overhead, ""]
    assert [rows[name]["best_trade_off"] for name in ("lora/a", "lora/fast-lr")] == [
        "False",
        "True",
    ]
    cli("report", "-o", tmp_path / "joined.html")
    first_screen = (tmp_path / "joined.html").read_text().partition("<main>")[0]
    assert "lora--fast-lr (50.0% right" in first_screen and "from a CPU" in first_screen


def test_their_page_on_a_phone(theirs, cli, suite, browser):
    cli("experiments", *BRIEF, "--set=device=cpu")
    cli("report")
    page = browser.new_page(offline=True, viewport={"width": 400, "height": 700})
    page.goto((suite / "report.html").as_uri())
    headline = page.locator(".finding").inner_text()
    assert "1 of PEFT's 4 were not timed, and of those full--a scored higher" in headline
    published = page.locator("#published")
    assert "Forgetting is the rise in loss" in published.inner_text()
    chart = published.locator("svg:visible")
    assert chart.locator("text").first.bounding_box()["height"] >= 10
    assert chart.bounding_box()["width"] <= 400
    assert "1 is lora--fast-lr" in published.inner_text()
    assert all(cell.bounding_box()["width"] <= 180 for cell in published.locator("td.words").all())
    twin = published.locator("tr", has_text="lora--fast-lr")
    assert twin.get_by_role("link").all_inner_texts() == ["lora--a"]

    page.get_by_label("Filter").fill("full")
    assert page.locator("output").inner_text() == "1 of 4"
    assert not page.locator("#no-match").is_visible()
    page.get_by_label("Pick full--a").check()
    page.get_by_label("Filter").fill("")
    page.locator("#group-1").get_by_label("Pick dora--a").check()
    assert published.get_by_label("Pick dora--a").is_checked()
    assert "Accuracy\t60.0%\t45.0%" in page.locator("#picked tbody tr").all_inner_texts()


@pytest.mark.parametrize(
    ("slower", "words"), [(3, "a and 1 other, which are too close to rank"), (9, "is the fastest")]
)
def test_the_fastest_is_named_only_if_it_clearly_is(slower, words):
    def row(name, overhead, is_best):
        theirs = Published.model_construct(experiment_name=name, model_id="m", test_accuracy=0.5)
        result = Result(run_info=RunInfo(status="success"))
        interval = (overhead - 2, overhead + 2)
        result.generation_info.arms["adapter"] = ArmResult(
            overhead_pct=overhead, overhead_ci_pct=interval
        )
        return Joined(theirs, SimpleNamespace(result=result), is_best)

    assert words in finding([row("a", 1, is_best=True), row("b", slower, is_best=False)])


def test_a_changed_adapter_is_neither_official_nor_joined(theirs, cli, suite, tmp_path):
    changed = ["--set=device=cpu", "--set=adapter.use_dora=true", "--json"]
    [result] = cli("experiments/lora/a", *BRIEF, *changed).json()["results"]
    assert not (suite / "inference_results/lora--a.json").exists()
    write(tmp_path / "changed/lora--a.json", result)
    cli("report", tmp_path / "changed", "-o", tmp_path / "joined.csv")
    with (tmp_path / "joined.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert rows
    assert not any(row.get("test_accuracy") and row.get("inference_overhead_pct") for row in rows)


def test_check_finds_no_fault_in_their_files(theirs, cli):
    found = cli("check", "--json").json()
    assert (found["errors"], len(found["checked"])) == ([], 3)
    assert [text for text in found["warnings"] if "prompts were cut" not in text] == []


def test_a_folders_own_training_parameters_win(theirs, suite):
    write(suite / "experiments/dora/a/training_params.json", {"dtype": "int4"})
    write(suite / "experiments/lora/a/training_params.json", {"attn_implementation": "eager"})
    assert load_one("experiments/dora/a").settings.use_4bit
    assert load_one("experiments/lora/a").settings.attn_implementation == "eager"


def test_experiments_on_a_large_base_share_no_worker(theirs, suite):
    shape = {"model_type": "llama", "hidden_size": 3072, "num_hidden_layers": 28}
    write(suite / "shape/config.json", shape)
    write(suite / "default_benchmark_params.json", {"model_id": "shape", "random_weights": True})
    experiments = [load_one(f"experiments/{method}/a") for method in ("lora", "dora")]
    assert list(map(len, groups_of(experiments, 8))) == [1, 1]


def test_versions_names_a_twin_and_trains_it_too(theirs, tmp_path):
    same = str(stub(tmp_path / "peft"))
    inference = plan([], False, ["experiments"], same, same)
    assert "fast-lr differs from experiments/lora/a only in its training" in inference.warnings[0]
    training = plan([], False, ["experiments"], same, same, training=True)
    names = [run.experiment.name for run in training.options.runs]
    assert (names, training.warnings) == (["dora--a", "lora--a", "lora--fast-lr"], [])
