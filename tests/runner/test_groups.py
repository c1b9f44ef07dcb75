"""Experiments of a suite that share one lockstep."""

import os
import signal

import pytest
from made_up import made_up, save
from support import run_here

from adapterbench import load
from adapterbench.commands.report.leaderboards import gather
from adapterbench.engines.transformers import arms, passes
from adapterbench.experiment.loading import load_one
from adapterbench.runner.groups import groups_of
from benchmarks.small_model import DORA, LORA, PREFIX


def results(run):
    return {r["run_info"]["experiment_name"]: load(r["path"]) for r in run.json()["results"]}


def shape(value):
    """Its keys, and which of them hold anything."""
    if isinstance(value, dict):
        return {key: shape(item) for key, item in value.items() if key != "shared_with"}
    return value is not None


def test_each_gets_the_result_that_it_would_alone(experiment, cli):
    invoked = LORA | {"alora_invocation_tokens": [5], "task_type": "CAUSAL_LM", "unheard_of": 1}
    adapters = {"a": invoked, "b": DORA, "c": PREFIX}
    folders = {f"m--{n}": experiment(config, name=f"m/{n}") for n, config in adapters.items()}
    for name, result in results(cli("experiments", "--json")).items():
        alone, info = run_here(folders[name]), result.generation_info
        assert info.sampling.shared_with == [other for other in folders if other != name]
        assert shape(info.model_dump()) == shape(alone.generation_info.model_dump())
        assert result.meta_info.parameters == alone.meta_info.parameters
        assert info.quality == alone.generation_info.quality
        logs = (
            [log.stage for log in r.generation_info.memory.memory_logs] for r in (result, alone)
        )
        assert next(logs) == next(logs)
        about = [
            [w for w in r.run_info.warnings if "LoRA" in w or "unheard" in w]
            for r in (result, alone)
        ]
        assert about[0] == about[1]
        assert len(about[0]) == 2 * (name == "m--a")


def test_each_gets_the_forgetting_on_its_own_general_text(experiment, cli):
    folders = {}
    for name, rank, text in [("a", 2, "The tide."), ("b", 4, "The tide."), ("c", 2, "The moon.")]:
        adapter = LORA | {"r": rank, "init_lora_weights": False}
        brief = {"prompts": {"short": ["Hi"]}, "num_inference_runs": 1}
        folders[name] = experiment(adapter, name=name, general_text="text.txt", **brief)
        (folders[name] / "text.txt").write_text(text)
    found = {
        name: run.generation_info for name, run in results(cli("experiments", "--json")).items()
    }
    assert [info.sampling.shared_with for info in found.values()] == [["b"], ["a"], []]
    for name, info in found.items():
        assert info.quality == run_here(folders[name]).generation_info.quality
        assert info.quality["adapter"].forgetting


@pytest.mark.parametrize("fault", ["crash", "write", "typo"])
def test_a_fault_costs_only_its_own_experiment(experiment, cli, monkeypatch, fault):
    attach = arms.attach_adapter

    def faulty(base, spec, report):
        adapted = attach(base, spec, report)
        if spec.adapter.config["r"] == 3 and fault == "write":
            next(base.model.parameters()).data += 1
        elif spec.adapter.config["r"] == 3:
            adapted.model.base_model.model.lm_head.register_forward_pre_hook(crash_in_the_end)
        return adapted

    def crash_in_the_end(module, inputs, calls=[]):  # noqa: B006
        calls.append(1)
        assert len(calls) < 12

    monkeypatch.setattr(arms, "attach_adapter", faulty)
    bad = LORA | {"r": 3} | ({"target_modules": ["typo"]} if fault == "typo" else {})
    for name, adapter in {"a": bad if fault == "crash" else LORA, "b": bad, "c": LORA}.items():
        experiment(adapter, name=f"m/{name}", prompts={"short": ["Hi"]})
    found = results(cli("experiments", "--json"))
    statuses = [result.run_info.status for result in found.values()]
    assert statuses == ["failed" if fault == "crash" else "success", "failed", "success"]
    assert found["m--c"].generation_info.sampling.generations == 2
    assert bool(found["m--c"].generation_info.sampling.shared_with) is (fault == "typo")


def test_ctrl_c_keeps_the_samples_of_every_member(experiment, cli, monkeypatch, suite):
    monkeypatch.setitem(passes.PASSES, "outputs", lambda *_: os.kill(os.getpid(), signal.SIGINT))
    for name in "abc":
        experiment(name=f"m/{name}")
    experiment(name="m/later", max_new_tokens=9)
    run = cli("experiments", "--json")
    found = results(run)
    assert (run.code, list(found)) == (130, ["m--a", "m--b", "m--c"])
    for result in found.values():
        assert result.run_info.status == "cancelled"
        assert result.generation_info.sampling.generations == 6
        assert result.headline["adapter"].overhead_ci_pct
    assert not list(suite.glob("*results/*.running.json"))


@pytest.mark.replayed
@pytest.mark.parametrize("ending", [OSError(24, "Too many open files"), None])
def test_a_group_that_measures_nothing_replaces_no_result(
    experiment, repository, cli, suite, monkeypatch, ending
):
    def supervise(*_):
        if ending:
            raise ending

    for name in "abc":
        experiment(name=f"m/{name}", prompts={"short": ["Hi"]}, quality=False)
    repository()
    assert cli("experiments").code == 0
    before = {file: file.read_bytes() for file in suite.glob("results/*")}
    monkeypatch.setattr("adapterbench.runner.supervise", supervise)
    run = cli("experiments", "--force", "--json")
    assert (run.code, [r.run_info.status for r in results(run).values()]) == (1, ["failed"] * 3)
    assert len(before) == 3
    assert before == {file: file.read_bytes() for file in suite.glob("results/*")}


def test_members_that_need_unequal_rounds_share_a_leaderboard():
    few, many = made_up("few", rounds=1), made_up("many")
    for category in many.generation_info.by_category.values():
        category.samples.append(category.samples[0].model_copy(update={"prompt": "The second"}))
    few.generation_info.sampling.stopped_by = "need"
    [group] = gather([save("results", few, many)]).groups
    assert len(group.entries) == 2


def test_only_equal_work_is_grouped(experiment):
    kinds = [
        {},
        {"adapter": DORA},
        {"max_new_tokens": 9},
        {"arms": ["control"]},
        {"arms": ["control"]},
    ]
    kinds += [{"prompts": {"short": ["Other"]}}, {}, {}, {}]
    loaded = [load_one(experiment(name=f"m/{n}", **kind)) for n, kind in enumerate(kinds)]
    groups = ["".join(member.name[-1] for member in each) for each in groups_of(loaded, 4)]
    assert groups == ["016", "2", "3", "4", "5", "78"]


@pytest.mark.replayed
def test_alone(experiment, cli):
    experiment(name="m/a"), experiment(name="m/b")
    found = results(cli("experiments", "--alone", "--json")).values()
    assert [result.generation_info.sampling.shared_with for result in found] == [[], []]
