import json
import os
import shutil
import signal

import jobs
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import git, result_of, wait_for

from adapterbench import load
from adapterbench.errors import InputError
from adapterbench.experiment.loading import load_one
from adapterbench.experiment.sweep import Point, parse_sweeps
from adapterbench.runner.suite import Machine
from adapterbench.schema.events import Measurements
from adapterbench.storage.provenance import describe_packages
from adapterbench.storage.staleness import folder_change
from benchmarks.small_model import LORA


@pytest.fixture
def ran(monkeypatch):
    """The experiments that were run. Times are made up, in this process."""
    seen = []

    def supervise(job, experiment, report, *_):
        seen.append(experiment)
        jobs.succeed(experiment, report)
        if experiment.settings.seed == 13:
            raise KeyboardInterrupt
        if experiment.settings.seed == 666:
            raise OSError("planted")

    monkeypatch.setattr("adapterbench.runner.supervise", supervise)
    monkeypatch.setattr("adapterbench.runner.groups.LARGEST_GROUP", 1)
    machines = [Machine(jobs.HARDWARE, describe_packages())]
    monkeypatch.setattr("adapterbench.runner.suite.describe_machine", lambda choice: machines)

    def take():
        names = [experiment.name for experiment in seen]
        take.last = list(seen)
        seen.clear()
        return names

    take.machines = machines
    return take


def test_one_failure_does_not_stop_the_rest(experiment, cli, ran):
    experiment(name="lora/a", sed=1)
    experiment(name="lora/b", seed=666)
    experiment(name="lora/c")
    run = cli("experiments/")
    assert (run.code, ran()) == (2, ["lora--b", "lora--c"])
    assert run.err.startswith("Error: experiments/lora/a/benchmark_params.json: sed")
    for words in ("3 experiments: 1 failed, 1 ran, 1 refused.", "lora--b: OSError: planted"):
        assert words in run.out
    shutil.rmtree("experiments/lora/a")
    assert (cli("experiments/").code, ran()) == (1, ["lora--b"])


def test_what_is_done_is_skipped_unless_forced_or_named(experiment, cli, ran):
    experiment(name="lora/a")
    experiment(name="lora/b")
    cli("experiments")
    assert len(ran()) == 2
    run = cli("experiments", "--json")
    assert ([r["cached"] for r in run.json()["results"]], ran()) == ([True, True], [])
    assert "2 cached" in cli("experiments/lora/a", "experiments/lora/b").out
    assert (cli("experiments/lora/a").code, ran()) == (0, ["lora--a"])
    assert (cli("experiments", "--force").code, len(ran())) == (0, 2)
    assert (cli("experiments", "--set", "seed=1").code, len(ran())) == (0, 2)
    assert (cli("experiments").code, ran()) == (0, [])


@pytest.mark.parametrize(
    "change", ["settings", "adapter", "prompts", "model", "packages", "hardware", "damage"]
)
def test_any_part_of_the_fingerprint_makes_it_run_again(experiment, cli, ran, tiny_model, change):
    model = shutil.copytree(tiny_model, os.path.abspath("model"))
    experiment(model=model)
    cli("experiments")
    assert (len(ran()), cli("experiments").code, ran()) == (1, 0, [])
    edits = {"settings": {"seed": 1}, "adapter": {"adapter": LORA | {"r": 2}}}
    experiment(model=model, **edits.get(change, {}), prompts=change == "prompts" and {"a": ["b"]})
    [machine] = ran.machines
    if change == "model":
        with open(f"{model}/model.safetensors", "r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(b"1234")
    elif change == "packages":
        machine.packages["peft-version"] = "99"
    elif change == "hardware":
        ran.machines[0] = Machine(
            jobs.HARDWARE.model_copy(update={"num_threads": 9}), machine.packages
        )
    elif change == "damage":
        os.truncate("temporary_results/lora--tiny.json", 100)
    assert (cli("experiments").code, ran()) == (0, ["lora--tiny"])


def test_a_branch_result_does_not_keep_main_from_filling_results(
    experiment, cli, ran, repository, suite
):
    experiment()
    repository()
    git(suite, "switch", "-c", "work")
    cli("experiments")
    git(suite, "switch", "main")
    cli("experiments")
    assert (len(ran()), (suite / "results/lora--tiny.json").exists()) == (2, True)


def test_a_longer_run_stands_for_its_folder_but_not_a_shorter_one(experiment, cli, ran, repository):
    experiment(time_budget_s=10, timeout_s=20)
    repository()
    cli("experiments")
    assert (len(ran()), cli("experiments", "--longer", 3).code, len(ran())) == (1, 0, 1)
    settings = load("results/lora--tiny.json").run_info.benchmark_config
    assert (settings["time_budget_s"], settings["timeout_s"]) == (30, 60)
    for again in ([], ["--longer", 2], ["--longer", 3]):
        assert (cli("experiments", *again).code, ran()) == (0, [])
    experiment(time_budget_s=None)
    assert (cli("experiments", "--longer", 3).code, ran()) == (0, ["lora--tiny"])
    assert cli("experiments", "--longer", 0).code == 2


def test_a_setting_that_is_newer_than_a_result_keeps_it_fresh(experiment):
    result = result_of(load_one(experiment()), Measurements())
    del result.run_info.benchmark_config["num_beams"]
    result = load(result.save("older.json"))
    identity = result.run_info.identity
    assert not folder_change(result, load_one(experiment()), identity)
    assert "num_beams" in folder_change(result, load_one(experiment(num_beams=2)), identity)


def test_an_interrupted_suite_shows_its_table_and_says_how_to_resume(experiment, cli, ran):
    for name, seed in (("a", 1), ("b", 13), ("c", 1)):
        experiment(name=f"lora/{name}", seed=seed)
    run = cli("experiments")
    assert (run.code, ran()) == (130, ["lora--a", "lora--b"])
    assert "1 ran, 1 cancelled, 1 not run. The same command" in run.out


def test_changed(experiment, cli, ran, repository, suite):
    for name in ("same", "edited", "committed", "same-prefix"):
        experiment(name=f"lora/{name}")
    assert "in no git repository" in cli("--changed", "main").err
    repository()
    run = cli("--changed", "main")
    assert (run.code, "No experiment folder differs" in run.out) == (0, True)
    git(suite, "switch", "-c", "work")
    experiment(name="lora/committed", seed=1)
    git(suite, "commit", "-am", "Change")
    experiment(name="lora/edited", seed=1)
    experiment(name="lora/same-new é")
    assert cli("--changed", "main").code == 0
    assert ran() == ["lora--committed", "lora--edited", "lora--same-new é"]
    assert 'Did you mean "main"' in cli("--changed", "mian").err


def test_a_sweep_is_a_cached_grid(experiment, cli, ran, repository, suite):
    folder = experiment()
    repository()
    run = cli(folder, "--sweep", "batch_size=1,2", "--sweep", "adapter.r=4,16")
    assert ran()[:2] == [f"lora--tiny+adapter.r=4+batch_size={size}" for size in (1, 2)]
    grid = [(e.adapter.config["r"], e.settings.batch_size) for e in ran.last]
    assert grid == [(4, 1), (4, 2), (16, 1), (16, 2)]
    finding, table, *_ = run.out.split("\n\n")
    assert finding.startswith("The overhead goes from") and "may be chance" in run.said
    assert table.split()[:3] == ["adapter.r", "batch_size", "Status"]
    sweep = load("temporary_results/lora--tiny+adapter.r=16+batch_size=2.json").run_info.sweep
    assert (sweep.experiment, sweep.point) == ("lora--tiny", {"adapter.r": 16, "batch_size": 2})
    cli(folder, "--sweep", "adapter.r=4,16,32", "--sweep", "batch_size=1,2")
    assert len(ran()) == 2
    assert not (suite / "results").exists()
    run = cli(folder, "--sweep", "adapter.r=0,2")
    assert (run.code, len(ran()), "--sweep: adapter.r: 0 is not valid" in run.err) == (2, 1, True)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("k=8, 64,8", [8, 64]),
        ('k=["q","v"],["k"],all-linear', [["q", "v"], ["k"], "all-linear"]),
        ('k="a,b",null,true,{"x":1,"y":2}', ["a,b", None, True, {"x": 1, "y": 2}]),
        ("revision=123,456", ["123", "456"]),
    ],
)
def test_sweep_values(text, values):
    assert [value for point in parse_sweeps([text]) for value in point.values.values()] == values


@pytest.mark.parametrize(
    "sweeps", [["r"], ["r="], ["r=1,,2"], ["=1"], ["r=1", "r=2"], [f"k{n}=1,2" for n in range(11)]]
)
def test_bad_sweeps(sweeps):
    with pytest.raises(InputError, match="--sweep"):
        parse_sweeps(sweeps)


@given(st.lists(st.text("aA/_ .*é", max_size=200), min_size=2, max_size=2, unique=True))
def test_points_get_different_and_safe_file_names(values):
    names = [Point(values={"model_id": value}).name("lora--a") for value in values]
    assert names[0].lower() != names[1].lower()
    assert all(name.isascii() and len(name) < 150 and not set(name) & set("/* ") for name in names)


@pytest.mark.replayed
def test_a_killed_suite_resumes(experiment, spawn, cli, suite, recording_for_workers):
    shutil.rmtree("experiments")
    experiment(name="lora/a")
    experiment(name="lora/b", time_budget_s=None)
    process = spawn("experiments", "--alone", job="replay")
    wait_for((suite / "temporary_results/lora--b.running.json").exists)
    process.send_signal(signal.SIGKILL)
    process.communicate()
    finished = (suite / "temporary_results/lora--a.json").read_text()
    results = cli("experiments", "--json").json()["results"]
    assert [(r["cached"], r["run_info"]["status"]) for r in results] == [
        *((True, "success"), (False, "success"))
    ]
    assert json.loads(finished)["run_info"] == results[0]["run_info"]
