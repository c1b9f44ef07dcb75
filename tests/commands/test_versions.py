"""`versions` on real copies of PEFT."""

import json
import os
from pathlib import Path

import peft
import pytest
from checkpoints import save_adapter
from peft import LoraConfig

import adapterbench
from adapterbench.engines.transformers.tasks.pretrained import Checkpoint
from benchmarks.planted_peft import (
    LORA_LAYER,
    append,
    commit_each,
    copy_peft,
    in_forward,
    scaling_the_update,
)
from benchmarks.small_model import LORA, PREFIX

BRIEF = {"prompts": {"short": ["Hi there"]}, "max_new_tokens": 3}
IA3 = {"peft_type": "IA3"}
# The times here are real, and one side now and then reads slower by chance.
ANY_TIME = "--threshold=1e9"

# Each call notes whose code it is, and whose PEFT and patches it finds around it.
WITNESS = """
from transformers.models.llama import modeling_llama as _llama
_SIDE, _rotate, _mlp = "{side}", _llama.rotate_half, _llama.LlamaMLP.forward

def _note(what):
    from peft.tuners.lora.layer import _SIDE as imported
    with open("{log}", "a") as log:
        print(_SIDE, imported, what, file=log)

def _rotate_half(x):
    _note("import")
    return _rotate(x)

def _mlp_forward(self, x):
    _note("generate")
    return _mlp(self, x)

_llama.rotate_half = _rotate_half
"""
WHILE_GENERATING = """
def _generate(self, *args, _generate=PeftModelForCausalLM.generate, **kwargs):
    from peft.tuners.lora import layer
    layer._llama.LlamaMLP.forward = layer._mlp_forward
    try:
        return _generate(self, *args, **kwargs)
    finally:
        layer._llama.LlamaMLP.forward = layer._mlp

PeftModelForCausalLM.generate = _generate
"""


@pytest.fixture
def checkout(tmp_path):
    return lambda name, additions=None: copy_peft(tmp_path / name, additions)


def by_name(run):
    return {change["name"].partition("--")[0]: change for change in run.json()["experiments"]}


def files_of(folder):
    return {file: file.stat().st_mtime_ns for file in folder.rglob("*") if file.is_file()}


@pytest.mark.slow
def test_each_side_runs_only_its_own_code(experiment, checkout, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("adapterbench.engines.transformers.passes.bench.SHORTEST_TURN_S", 0)
    log, loads, load = tmp_path / "log", [], Checkpoint.load_model
    monkeypatch.setattr(Checkpoint, "load_model", lambda *args: loads.append(1) or load(*args))
    old, new = (
        checkout(
            side,
            {
                LORA_LAYER: WITNESS.format(side=side, log=log) + in_forward("_note('layer')"),
                "peft_model.py": WHILE_GENERATING,
            },
        )
        for side in "ab"
    )
    run = cli("versions", experiment(**BRIEF), "--old", old, "--new", new, "--json")
    assert (by_name(run)["lora"]["generations"], len(loads)) == (2, 1)
    lines = [tuple(line.split()) for line in log.read_text().splitlines()]
    assert set(lines) == {(s, s, what) for s in "ab" for what in ("layer", "import", "generate")}
    # The last generation: 3 tokens, each a turn for both sides, of 2 blocks with 5 calls.
    turns = [{side for side, _, _ in lines[-60:][start : start + 10]} for start in range(0, 60, 10)]
    assert [one | other for one, other in zip(turns[::2], turns[1::2], strict=True)] == [
        {"a", "b"}
    ] * 3
    assert all(len(turn) == 1 for turn in turns)


@pytest.mark.slow
def test_a_commit_against_edits_by_a_real_worker(experiment, checkout, spawn, cli, suite):
    [commit] = commit_each(repo := checkout("repo"), [])
    append(repo, {LORA_LAYER: scaling_the_update(1.02)})
    before = files_of(repo)
    run = spawn("versions", experiment(**BRIEF), "--old", f"{repo}@main", "--new", repo, "--json")
    out, err = run.communicate()
    found = json.loads(out)
    assert (run.returncode, found["regressions"], files_of(repo)) == (1, 1, before), err
    for side, dirty in (("old", False), ("new", True)):
        about = [found[side][key] for key in ("version", "commit", "dirty")]
        assert about == [peft.__version__, commit, dirty]
    assert (found["old"]["ref"], found["new"]["ref"]) == ("main", None)
    [change] = found["experiments"]
    assert (change["outputs_equal"], change["regression"]) == (False, True)
    assert {form: c["unchanged"] for form, c in change["outputs"].items()} == {
        "unmerged": False,
        "merged": True,
        "generating": False,
    }
    assert change["change_ci_pct"][0] < change["change_pct"] < change["change_ci_pct"][1]
    assert (list(change["phases"]), list(change["operations"])) == (
        ["prefill", "decode"],
        ["inject", "load", "merge"],
    )
    assert change["counts"]["new"]["decode"]["flops"] > change["counts"]["old"]["decode"]["flops"]
    assert adapterbench.load(found["path"]).versions.regressions == 1
    assert not list(Path(os.environ["TMPDIR"]).glob("adapterbench-*/peft"))
    assert cli("report", "temporary_results", "-o", "page.html").code == 0
    assert "the output changed for the same weights" in (suite / "page.html").read_text()


def test_a_suite_with_each_kind_of_change(experiment, checkout, cli):
    raising = "def _raise(*args, **kwargs): raise ValueError('planted')\n"
    new = checkout(
        "new",
        {
            LORA_LAYER: "_HOARD = []"
            + in_forward("_HOARD[:] = _HOARD or [torch.zeros(2**20)]")
            + "Linear.get_delta_weight = lambda *a, f=Linear.get_delta_weight: 1.02 * f(*a)",
            "tuners/ia3/layer.py": raising + "Linear.merge = _raise",
            "tuners/vera/layer.py": raising + "Linear.forward = _raise",
        },
    )
    old = checkout("old", {"tuners/loha/layer.py": raising + "LoHaLayer.update_layer = _raise"})
    adapters = {"lora": LORA, "ia3": IA3, "prefix": PREFIX, "typo": LORA | {"r": "eight"}}
    adapters |= {name: {"peft_type": name, "r": 4} for name in ("vera", "loha")}
    adapters["both"] = LORA | {"target_modules": ["nothing"]}
    for name, adapter in adapters.items():
        experiment(adapter, f"{name}/tiny", **BRIEF, num_inference_runs=1)
    experiment(name="compiled/tiny", torch_compile=True)
    run = cli("versions", "experiments", "--old", old, "--new", new, ANY_TIME, "--json")
    found = by_name(run)
    assert (run.code, run.json()["regressions"]) == (2, 3), found
    merged, memory = found["lora"]["reasons"][-2:]
    assert "the merged output changed" in merged and "its tensors peak at" in memory
    peak = found["lora"]["peak_memory"]
    assert peak["new_mb"] - peak["old_mb"] == pytest.approx(4, abs=0.02)
    assert "merging: PEFT cannot merge this IA3: planted" in found["ia3"]["reasons"][0]
    assert found["vera"]["reasons"] == ["it now fails: it fails with ValueError: planted"]
    assert "only on the new PEFT" in found["loha"]["skipped"]
    assert (found["prefix"]["outputs_equal"], found["prefix"]["regression"]) == (True, False)
    assert (found["prefix"]["peak_memory"]["change_pct"], found["prefix"]["generations"]) == (0, 2)
    assert "matches no module" in found["both"]["error"] and "eight" in found["typo"]["error"]
    assert "It fails with both copies of PEFT" in found["both"]["error"]
    assert found["both"]["error"].endswith("Mend this experiment, or leave it out.")
    assert "torch_compile" in found["compiled"]["skipped"]


@pytest.mark.slow
def test_the_oldest_release_and_what_it_lacks(experiment, tiny_model, cli, tmp_path, monkeypatch):
    """A saved config holds every field of today's PEFT, which are harmless at their defaults."""
    monkeypatch.setattr("adapterbench.commands.versions.analysis.trend_warnings", lambda _: ())
    trained = save_adapter("trained", tiny_model, LoraConfig(task_type="CAUSAL_LM"), steps=1)
    method = experiment({"peft_type": "HIRA"}, "hira/tiny")
    field = experiment(LORA | {"lora_ga_config": {"direction": "ArB2r"}}, "field/tiny")
    brief = ["--set=num_inference_runs=1", "--set=max_new_tokens=2", "--set=prompt_tokens=8"]
    run = cli("versions", trained, method, field, "--old", "0.18.1", ANY_TIME, *brief, "--markdown")
    assert run.code == 0
    assert f"No regression was found from 0.18.1 to {peft.__version__} in 1 experiment" in run.out
    assert "| equal |" in run.out and "Warnings" not in run.out
    assert "0.18.1, has no method HIRA" in run.out
    assert "0.18.1, has no field lora_ga_config" in run.out
    fetched = {folder.name for folder in (tmp_path / "kept/peft/0.18.1").iterdir()}
    assert fetched == {"peft", "peft-0.18.1.dist-info"}


@pytest.mark.slow
def test_affected_runs_only_the_users_of_a_changed_file(experiment, checkout, cli):
    experiment(**BRIEF, num_inference_runs=1)
    experiment(IA3, "ia3/tiny", **BRIEF)
    old, new = checkout("old"), checkout("new")
    arguments = ["versions", "experiments", "--old", old, "--new", new, "--affected"]
    assert "No experiment runs a file that changed" in cli(*arguments).out
    append(new, {"tuners/ia3/__init__.py": "X = 1", "tuners/vera/layer.py": "X = 1"})
    run = cli(*arguments, "--json")
    assert (list(by_name(run)), run.json()["unaffected"]) == (["ia3"], ["lora--tiny"])


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("nowhere", "is no folder or release"),
        ("", "is no folder or release"),
        ("nowhere@main", "is no folder or release"),
        ("0.999.0", "pip could not fetch"),
        ("experiments", "is not PEFT"),
        (".@main", "is not PEFT"),
        (".@mian", 'Did you mean "main"'),
        ("broken", "does not import: ModuleNotFoundError: No module named 'missing'"),
    ],
)
def test_a_bad_spec_is_named_before_a_model_loads(
    experiment, repository, cli, monkeypatch, spec, words
):
    monkeypatch.delattr(Checkpoint, "load_model")
    folder = experiment()
    (package := Path("broken/src/peft")).mkdir(parents=True)
    for name in ("__init__.py", "peft_model.py"):
        (package / name).write_text("import missing")
    repository()
    run = cli("versions", folder, "--old", spec)
    assert (run.code, f"Error: --old {spec}: " in run.err, words in run.err) == (2, True, True)


@pytest.mark.slow
def test_a_four_bit_base_is_left_as_it_was(experiment, cli):
    same = Path(peft.__file__).parent
    ran = cli("versions", experiment(use_4bit=True, **BRIEF), "--old", same, "--json")
    [change] = ran.json()["experiments"]
    assert (change["error"], change["outputs_equal"]) == (None, True)


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "equal"), [(1, True), (1.02, False), (0, False)])
def test_half_precision_hides_no_change(experiment, checkout, cli, factor, equal):
    old, new = Path(peft.__file__).parent, checkout("new", {LORA_LAYER: scaling_the_update(factor)})
    folder = experiment(**BRIEF, dtype="bfloat16", num_inference_runs=1)
    change = by_name(cli("versions", folder, "--old", old, "--new", new, "--json"))["lora"]
    assert (change["outputs_equal"], change["outputs"]["merged"]["unchanged"]) == (equal, True)
