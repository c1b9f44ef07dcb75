"""A stale result is never called current, and a good one is never lost."""

import json
import shutil
import sys
from datetime import datetime, timedelta
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import jobs
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from made_up import quiet
from support import git, synthetic

from adapterbench import load
from adapterbench.commands.check.freshness import result_warnings
from adapterbench.experiment.loading import load_one
from adapterbench.experiment.methods import known_methods
from adapterbench.files import write_atomically
from adapterbench.runner.suite import Machine
from adapterbench.schema.events import Note, Prompts, Skipped, Timed
from adapterbench.schema.generation import Prompt
from adapterbench.storage import provenance
from benchmarks.small_model import LORA


@pytest.fixture
def ran(monkeypatch):
    """Runs are made up in this process. An adapter's overhead is its rank."""
    done = []

    def supervise(job, experiment, report, *_):
        rank, rng = experiment.adapter.config["r"], np.random.default_rng(len(done))
        generations = synthetic(rng, 2, lambda _, times: times * (1 + rank / 100), quiet, steps=2)
        report(jobs.HARDWARE)
        report(Prompts({g.category: [Prompt(prompt="Hi")] for g in generations}))
        report(Skipped("merged", "there is no model"))
        for generation in generations:
            report(Timed(generation))
        done.append(experiment)
        report(Note(f"run {len(done)}."))
        getattr(supervise, "meanwhile", lambda: None)()

    def machines(choice):
        return [Machine(jobs.HARDWARE, provenance.describe_packages())]

    class Ticking(datetime):
        @classmethod
        def now(cls, zone):
            return datetime(2026, 1, 1, tzinfo=zone) + timedelta(minutes=len(done))

    monkeypatch.setattr("adapterbench.runner.supervise", supervise)
    monkeypatch.setattr("adapterbench.runner.suite.describe_machine", machines)
    monkeypatch.setattr("adapterbench.runner.groups.LARGEST_GROUP", 1)
    monkeypatch.setattr(provenance, "datetime", Ticking)
    return SimpleNamespace(done=done, supervise=supervise)


def cached(cli, *arguments):
    [result] = cli(*arguments or ["experiments"], "--json").json()["results"]
    return result["cached"]


def test_a_bare_diff_judges_the_folder_as_it_now_is(experiment, repository, cli, suite, ran):
    folder = experiment()
    repository()
    cli("experiments")
    git(suite, "add", "-A")
    git(suite, "commit", "-m", "Measure")
    git(suite, "switch", "-c", "work")

    def after_editing(rank, run=True):
        experiment(LORA | {"r": rank})
        if run:
            cli("experiments")
        found = cli("diff", "--json")
        return found.code, found.json()["experiments"][0]["status"]

    assert [after_editing(rank) for rank in (90, 4, 90)] == [
        (1, "compared"),
        (0, "compared"),
        (1, "compared"),
    ]
    cli(folder, "--set", "batch_size=2")
    assert after_editing(90, run=False) == (1, "compared")
    assert after_editing(8) == (0, "unchanged")
    assert after_editing(7, run=False) == (0, "stale")
    assert cli("diff", "--strict").code == 1


def test_the_code_that_would_be_imported_counts(experiment, cli, ran, tmp_path, monkeypatch):
    file = tmp_path / "checkout/peft/__init__.py"
    write_atomically(file, '__version__ = "9.9.dev0"\n')
    git(file.parents[1], "init")
    git(file.parents[1], "add", "-A")
    git(file.parents[1], "commit", "-m", "Start")
    experiment()
    known_methods()
    monkeypatch.syspath_prepend(file.parents[1])
    monkeypatch.delitem(sys.modules, "peft", raising=False)
    [result] = cli("experiments", "--json").json()["results"]
    packages = result["meta_info"]["package_info"]
    assert packages["peft-version"] == "9.9.dev0"
    assert packages["peft-commit-hash"] == git(file.parents[1], "rev-parse", "HEAD")
    assert cached(cli)
    file.write_text(file.read_text() + "slow = True\n")
    assert not cached(cli)


@pytest.mark.parametrize(
    ("change", "stale"),
    [
        *((name, True) for name in ("chat_template.jinja", "tokenizer.json", "base/config.json")),
        *((name, True) for name in ("accelerate", "diffusers", "tokenizers", "measuring")),
        *(
            (name, False)
            for name in (
                "adapterbench",
                "timeout_s",
                "base/notes.txt",
                "base/notes.json",
                "trainer_state.json",
            )
        ),
    ],
)
def test_what_makes_a_result_stale(
    experiment, repository, cli, ran, tiny_model, suite, monkeypatch, change, stale
):
    base = shutil.copytree(tiny_model, suite / "base")
    folder = experiment(model=base)
    (folder / "adapter_model.safetensors").write_text("weights")
    repository()
    cli("experiments")
    version = provenance.package_version
    if "." in change:
        with ((suite if "/" in change else folder) / change).open("a") as file:
            file.write(" ")
    elif change == "timeout_s":
        experiment(model=base, timeout_s=9999)
    elif change == "measuring":
        monkeypatch.setattr(provenance, "METHOD_VERSION", "99")
    else:
        monkeypatch.setattr(
            provenance, "package_version", lambda n: ("99", None) if n == change else version(n)
        )
    warnings = result_warnings(folder, load_one(folder), {}, provenance.describe_packages())
    assert ["is stale" in warning for warning in warnings] == [True] * stale
    assert cached(cli) is not stale


def test_a_leaderboard_says_where_the_code_differs(cli, suite):
    from made_up import made_up, save

    cli("report", save("r", made_up("a"), made_up("b", peft="2.0")), "-o", "r.md")
    assert "not all measured with the same code of peft" in (suite / "r.md").read_text()


def test_checkpoints_of_one_name_are_both_kept(experiment, repository, cli, suite, ran):
    for name, rank in (("runA", 10), ("runB", 20), ("runC", 30), ("runD", 40)):
        shutil.copytree(
            experiment(LORA | {"r": rank}), f"{name}/checkpoint-{500 if rank < 30 else 9}"
        )
    repository()
    for path in ("runA", "runB", "runA", "runB"):
        cli(f"{path}/checkpoint-500")
    assert cli("runC", "runD").code == cli("runD/checkpoint-9").code == 0
    ranks = {f.stem: load(f).run_info.peft_config["r"] for f in suite.glob("results/*.json")}
    assert ranks == {
        "checkpoint-500": 10,
        "runB--checkpoint-500": 20,
        "runC--checkpoint-9": 30,
        "runD--checkpoint-9": 40,
    }


def test_other_work_is_not_replaced_in_silence(experiment, repository, cli, suite, ran):
    folder = experiment()
    repository()
    cli(folder)
    assert "other work" not in cli(folder).err
    assert "result of other work (batch_size was 1 and is 2)" in cli(experiment(batch_size=2)).err
    kept = [load(file).run_info.warnings[0] for file in suite.glob("temporary_results/*.json")]
    assert sorted(kept) == ["run 1.", "run 2."]


def test_a_suite_says_once_what_it_replaced(experiment, repository, cli, ran):
    folders = [experiment(name=f"lora/{name}") for name in "abc"]
    repository()
    cli(*folders, "--alone")
    for name in "abc":
        experiment(name=f"lora/{name}", batch_size=2)
    said = " ".join(cli(*folders, "--alone").err.split())
    assert said.count("other work") == 1
    assert "lora--a.json and 2 more held the result of other work (batch_size was 1" in said


def test_a_suite_keeps_the_branch_at_which_it_was_read(experiment, repository, cli, suite, ran):
    for name in "ab":
        experiment(name=f"lora/{name}")
    repository()
    git(suite, "switch", "-c", "work")
    experiment(LORA | {"r": 50}, "lora/b")
    git(suite, "commit", "-am", "Change")
    ran.supervise.meanwhile = lambda: git(suite, "switch", "main")
    results = cli("experiments", "--json").json()["results"]
    assert [result["run_info"]["git"]["branch"] for result in results] == ["work", "work"]
    assert not (suite / "results").exists()


def test_any_mix_of_edits_runs_branches_and_commits(experiment, cli, suite, ran, monkeypatch):
    monkeypatch.setattr(provenance, "describe_packages", cache(provenance.describe_packages))

    def rank_now():
        return json.loads((suite / "experiments/lora/tiny/adapter_config.json").read_text())["r"]

    def commit():
        git(suite, "add", "-A")
        git(suite, "commit", "--allow-empty", "-m", "Change")

    class Suite(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            for entry in suite.iterdir():
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
            (suite / ".gitignore").write_text("temporary_results/\n")
            experiment()
            git(suite, "init", "--initial-branch=main")
            self.first = len(ran.done)
            cli("experiments")
            commit()
            git(suite, "branch", "work")

        @rule(rank=st.sampled_from([8, 40, 80]))
        def edit(self, rank):
            experiment(LORA | {"r": rank})

        @rule(options=st.sampled_from([[], [], ["--force"], ["--set", "batch_size=2"]]))
        def run(self, options):
            [result] = cli("experiments", *options, "--json").json()["results"]
            run = result["run_info"]
            assert run["peft_config"]["r"] == rank_now()
            assert run["benchmark_config"]["batch_size"] == 1 + ("--set" in options)

        @rule(branch=st.sampled_from(["main", "work"]))
        def switch(self, branch):
            commit()
            git(suite, "switch", branch)

        @rule()
        def keep(self):
            commit()

        @invariant()
        def diff_judges_only_the_folder_as_it_is(self):
            [change] = cli("diff", "--json").json()["experiments"]
            if change["status"] == "stale":
                return
            place = change["new_file"]
            text = git(suite, "show", place) if ":" in place else Path(place).read_text()
            judged = json.loads(text)["run_info"]
            assert judged["benchmark_config"]["batch_size"] == 1
            assert judged["peft_config"]["r"] == rank_now(), change

        @invariant()
        def no_result_is_lost(self):
            files = "".join(file.read_text() for file in suite.glob("*results/*.json"))
            kept = files + git(suite, "log", "--all", "-p", "--", "results")
            assert [
                n for n in range(self.first, len(ran.done)) if f"run {n + 1}." not in kept
            ] == []

    run_state_machine_as_test(Suite, settings=settings(max_examples=10, stateful_step_count=14))
