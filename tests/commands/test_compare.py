import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from checkpoints import ROWS, pairs_of, plain_loss, save_adapter, write_rows
from peft import IA3Config, LoraConfig, PrefixTuningConfig, get_peft_model
from support import QUICK, ROOT, git, ignore, result_of, screen_of, silent, synthetic
from transformers import AutoModelForCausalLM, AutoTokenizer

import adapterbench
from adapterbench.commands import study_named
from adapterbench.commands.compare.command import plan
from adapterbench.data import dataset
from adapterbench.engines.transformers.passes.bench import set_up
from adapterbench.engines.transformers.tasks.pretrained import Checkpoint
from adapterbench.engines.transformers.tensors import unique
from adapterbench.errors import InputError
from adapterbench.schema.events import Measurements, Timed
from adapterbench.schema.generation import Answers, Prompt
from adapterbench.settings.layers import parse_assignments
from benchmarks.small_model import DORA, LORA, PREFIX

CAUSAL = {"task_type": "CAUSAL_LM"}
BRIEFLY = ["--set", "num_inference_runs=1", "--set", "max_new_tokens=2", "--set", "device=cpu"]
IA3 = {"peft_type": "IA3"}
PYTHON_WITH_MADE_UP_TIMES = f"""#!/bin/sh
if [ "$1" = -c ]; then exec "{sys.executable}" "$@"; fi
test -f "$1" && shift &&
  exec "{sys.executable}" "{ROOT}/tests/with_job.py" dora_takes_twice_as_long "$@"
"""


def names(run):
    return [candidate["name"] for candidate in run.json()["candidates"]]


def test_checkpoints_of_three_methods(tiny_model, cli, suite):
    configs = {
        "lora": LoraConfig(target_modules="all-linear", **CAUSAL),
        "ia3": IA3Config(**CAUSAL),
        "prefix": PrefixTuningConfig(num_virtual_tokens=4, **CAUSAL),
    }
    folders = [save_adapter(f"out/{n}", tiny_model, c, steps=30) for n, c in configs.items()]
    run = cli(
        "compare", *folders, "--set", f"dataset={write_rows('eval.jsonl')}", *BRIEFLY, "--json"
    )
    assert run.code == 0, run.err
    found = run.json()
    lora, ia3, _ = candidates = found["candidates"]
    assert [(c["name"], c["source"]) for c in candidates] == [(n, f"out/{n}") for n in configs]
    assert (found["reference"], lora["change_pct"], lora["loss_change"]) == ("lora", 0, 0)
    for candidate, folder in zip(candidates, folders, strict=True):
        expected = plain_loss(tiny_model, folder, pairs_of(ROWS))
        assert candidate["answer_loss"] == pytest.approx(expected, abs=1e-4)
        assert candidate["overhead_ci_pct"][0] < candidate["overhead_pct"]
        assert candidate["adapter_size_mb"] > 0 and candidate["peak_ram_memory_mb"] > 0
    assert ia3["loss_change"] == pytest.approx(ia3["answer_loss"] - lora["answer_loss"], abs=1e-5)
    assert 0 < ia3["loss_change_ci"][0] < ia3["loss_change"] < ia3["loss_change_ci"][1]
    assert found["advice"].startswith("Choose lora: it has the lowest loss")

    assert found["path"] == str(suite / "temporary_results/lora-vs-ia3-vs-prefix.compare.json")
    info = adapterbench.load(found["path"]).generation_info
    assert (len(info.answers.tokens), info.sampling.generations) == (30, 12)
    assert info.arms["prefix"].adapter.peft_config["num_virtual_tokens"] == 4
    assert list(info.by_category["short"].samples[0].individual_runs[0].step_times["decode"]) == [
        "base",
        *configs,
    ]


def test_the_base_is_loaded_once_and_shared(experiment, monkeypatch):
    loads, real = [], Checkpoint.load_model
    monkeypatch.setattr(Checkpoint, "load_model", lambda *args: loads.append(1) or real(*args))
    folders = [str(experiment(LORA | {"r": r}, f"lora/r{r}")) for r in (1, 2, 3)]
    with set_up(plan([], False, folders), ignore) as bench:
        base, *others = (unique(arm.model.parameters()).keys() for arm in bench.arms)
    assert (len(loads), [base <= other for other in others]) == (1, [True] * 3)


@pytest.mark.replayed
def test_it_is_routed_like_a_run_and_stays_out_of_diff_and_check(
    experiment, repository, cli, suite
):
    folders = [experiment(), experiment(IA3, "ia3/tiny")]
    repository()
    run = cli("compare", *folders)
    assert (run.code, "results/lora--tiny-vs-ia3--tiny.compare.json" in run.out) == (0, True)
    assert "--set dataset=FILE" in run.said
    assert not any("orphaned" in w for w in cli("check", "--json").json()["warnings"])
    found = adapterbench.compare(folders, use_4bit=True, adapter={"task_type": "CAUSAL_LM"})
    assert ("nf4" in found.meta_info.base_dtypes, found.run_info.overridden) == (True, True)
    assert found.comparison.candidates[1].change_ci_pct
    assert cli("compare", *folders, "--markdown").out.startswith("### Which to choose")


def test_folders_of_one_name_stay_apart(tiny_model, cli):
    given = ["a/checkpoint-500", "b/checkpoint-500", "a/checkpoint-1000", "base"]
    for rank, folder in enumerate(given, 1):
        save_adapter(folder, tiny_model, LoraConfig(r=rank))
    run = cli(
        "compare", "a", given[1], "base", given[1], *BRIEFLY, "--set", "prompt_tokens=4", "--json"
    )
    assert names(run) == [given[0], "checkpoint-1000", given[1], "suite/base", f"{given[1]} #2"]
    sizes = [candidate["adapter_size_mb"] for candidate in run.json()["candidates"]]
    assert [round(size / sizes[0]) for size in sizes] == [1, 3, 2, 4, 2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "owner/other"}, 'different bases: model_id is .* and "owner/other"'),
        ({"revision": "v2"}, "different bases: revision"),
        ({"batch_size": 2}, "different work: batch_size is 1 for the one and 2 for the other"),
        ({"use_8bit": True}, "different work: use_8bit"),
        ({"prompts": {"short": ["Other"]}}, "prompts_file names files that differ"),
    ],
)
def test_other_bases_and_other_work_are_refused(experiment, suite, change, message):
    with pytest.raises(InputError, match=f"lora--tiny and lora--b .*{message}"):
        adapterbench.compare([experiment(), experiment(name="lora/b", **change)])
    assert not list(suite.glob("*results"))


def test_a_copy_of_the_base_is_the_same_base_and_other_measuring_is_named(experiment, tiny_model):
    other = experiment(
        name="lora/b",
        model=shutil.copytree(tiny_model, Path.cwd() / "copy"),
        warmup_runs=3,
        batch_size=2,
    )
    planned = plan(parse_assignments(["batch_size=4"]), False, [str(experiment()), str(other)])
    assert [text[:27] for text in planned.warnings] == ["warmup_runs: 3 of lora--b i"]


def test_another_chat_template_is_other_work(tiny_model, cli):
    for name in "ab":
        tokenizer = AutoTokenizer.from_pretrained(tiny_model)
        tokenizer.chat_template = name + "{{ messages[0].content }}"
        tokenizer.save_pretrained(save_adapter(name, tiny_model, LoraConfig()))
    run = cli("compare", "a", "b", *BRIEFLY, "--set", "chat_template=true")
    assert (run.code, "tokenizer or chat template of b" in run.err) == (2, True)
    assert cli("compare", "a", "b", *BRIEFLY, "--set", "prompt_tokens=4").code == 0


def test_those_that_cannot_be_built_are_reported_and_the_rest_run(experiment, cli):
    static = {"cache_implementation": "static"}
    faults = {
        "weights": (LORA, "not a file of plain tensors"),
        "target": (LORA | {"target_modules": ["typo"]}, '"typo" matches no module'),
        "file": (LORA | {"r": 0}, "r: 0 is not valid"),
        "run": (PREFIX, "cannot generate with"),
        "room": (PREFIX | {"num_virtual_tokens": 300}, "leave no room"),
    }
    bad = [experiment(adapter, f"bad/{name}", **static) for name, (adapter, _) in faults.items()]
    (bad[0] / "adapter_model.safetensors").write_text("a pointer")
    good = [experiment(**static), experiment(IA3, "ia3/tiny", **static)]
    run = cli("compare", *bad, *good, "--json")
    *failed, lora, ia3 = run.json()["candidates"]
    assert (run.code, run.json()["reference"], lora["error"]) == (1, "lora--tiny", None)
    assert ia3["change_ci_pct"]
    for candidate, (_, words) in zip(failed, faults.values(), strict=True):
        assert words in candidate["error"] and candidate["overhead_pct"] is None
    assert "bad--target could not be built" in cli("compare", good[0], bad[1]).out
    run = cli("compare", *bad[:2])
    assert (run.code, "No adapter could be built" in run.err) == (2, True)


def test_each_keeps_the_vocabulary_that_it_was_trained_with(tiny_model):
    base = AutoModelForCausalLM.from_pretrained(tiny_model)
    base.resize_token_embeddings(300)
    get_peft_model(base, LoraConfig()).save_pretrained("grown")
    save_adapter("plain", tiny_model, LoraConfig())
    result = adapterbench.compare(["grown", "plain"], dataset=write_rows("d.jsonl"), **QUICK)
    grown, plain = result.comparison.candidates
    assert plain.answer_loss == pytest.approx(
        plain_loss(tiny_model, "plain", pairs_of(ROWS)), abs=1e-4
    )
    assert grown.answer_loss > result.generation_info.quality["base"].answer_loss
    assert result.generation_info.quality["grown"].max_logit_difference < 1e-5


def test_a_folder_as_it_was_in_git(experiment, repository, cli, suite):
    folder = experiment(prompts_file="../shared.json")
    (folder.parent / "shared.json").write_text('{"a": ["Hi"]}')
    commit = repository()
    experiment(LORA | {"r": 16}, prompts_file="../shared.json")
    run = cli("compare", f"{commit}:experiments/lora/tiny", folder, "--json")
    assert names(run) == [f"lora--tiny@{commit[:7]}", "lora--tiny"]
    old, new = (candidate["adapter_size_mb"] for candidate in run.json()["candidates"])
    assert new == pytest.approx(2 * old, rel=0.01)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "two adapters or more"),
        (["experiments/lora/tini"], 'Did you mean "tiny"'),
        (["mian:experiments/lora/tiny"], 'Did you mean "main"'),
        (["main:experiments/lora/none"], "main has no experiment at"),
        (["experiments", "--set", "sed=1"], "sed: unknown key"),
        (["experiments", "--set", "adapter_id=a/b"], "name each adapter as a PATH"),
        (["experiments", "--threshold", "-1"], "0 or more"),
    ],
)
def test_bad_input(experiment, repository, cli, arguments, message):
    folder = experiment()
    repository()
    run = cli("compare", folder, *arguments)
    assert (run.code, message in run.err) == (2, True), run.err


@pytest.fixture
def judged(experiment):
    """The comparison of candidates with known overheads and losses. The base's loss is 3."""

    def judge(overheads, losses=None, noise=silent, threshold=None):
        folders = [str(experiment(name=name)) for name in overheads]
        study, measured = plan([], False, folders, threshold), Measurements()
        rng = np.random.default_rng(0)
        runs = {
            name: synthetic(rng, 6, lambda _, t, pct=pct: t * (1 + pct / 100), noise)
            for name, pct in overheads.items()
        }
        for index, first in enumerate(next(iter(runs.values()))):
            times = {
                phase: {"base": arms["base"]}
                | {n: r[index].times[phase]["adapter"] for n, r in runs.items()}
                for phase, arms in first.times.items()
            }
            measured.add(Timed(replace(first, times=times)))
            measured.prompts[first.category] = [Prompt()]
        if losses:
            scattered = {
                n: list(loss + np.random.default_rng([*n.encode()]).normal(0, 0.1, 50))
                for n, loss in {"base": 3, **losses}.items()
            }
            measured.add(Answers(tokens=[1] * 50, losses=scattered))
        return result_of(study, measured)

    return judge


def test_a_change_is_against_the_first_and_a_candidate_can_be_beaten(judged):
    result = judged({"a": 10, "b": 32, "c": 10, "d": 0}, {"a": 1, "b": 2, "c": 2, "d": 2.5})
    a, b, c, d = result.comparison.candidates
    assert [x.overhead_pct for x in (a, b, c, d)] == pytest.approx([10, 32, 10, 0])
    assert (b.change_pct, d.change_pct) == pytest.approx((20, -9.091), abs=0.001)
    assert [x.verdict for x in (b, c, d)] == ["slower", "same", "faster"]
    assert [x.beaten_by for x in (a, b, c, d)] == [[], ["a"], [], []]
    assert "b is beaten on both time and quality by a." in screen_of(result)
    assert screen_of(result).splitlines()[2] == result.comparison.advice


@pytest.mark.parametrize(
    ("overheads", "losses", "choice", "words"),
    [
        ({"a": 20, "b": 5}, {"a": 2, "b": 1}, "b", "lowest loss, and no other is clearly faster"),
        ({"a": 25, "b": 0}, {"a": 1, "b": 2}, "a", "If speed matters more, b takes 20.0% less"),
        ({"a": 25, "b": 0}, {"a": 1, "b": 0.97}, "b", "no clear difference in loss"),
        ({"a": 5, "b": 5}, {"a": 3.5, "b": 4}, None, "No adapter has clearly better answers"),
        ({"a": 25, "b": 0}, None, "b", "it takes 20.0% less time than a"),
        ({"a": 5, "b": 5}, None, None, "Take either"),
    ],
)
def test_the_advice(judged, overheads, losses, choice, words):
    found = judged(overheads, losses).comparison
    assert (found.choice, words in found.advice) == (choice, True), found.advice


@pytest.mark.parametrize(
    ("pairing", "advice", "passed"),
    [("step", "For speed, choose a", False), ("run", "a and b are the fastest, and cost", None)],
)
def test_equal_operators_settle_only_what_the_times_leave_open(
    experiment, cli, step_costs, pairing, advice, passed
):
    """One round of whole generations gives no interval."""
    step_costs(lambda arm: 0.3 if arm == "b" else 0)
    folders = [experiment(name=name, pairing=pairing, num_inference_runs=1) for name in "ab"]
    run = cli("compare", *folders, "--threshold=5", "--json")
    assert (run.code, run.json()["passed"]) == (1, passed)
    assert run.json()["advice"].startswith(advice)


def test_noise_gives_no_choice(judged):
    found = judged({"a": 5, "b": 5}, noise=lambda rng, n: rng.lognormal(0, 0.3, (n, 2))).comparison
    assert (found.choice, "cannot be told apart from" in found.advice) == (None, True)


@pytest.mark.parametrize(("threshold", "passed"), [(None, True), (1, False), (6, True)])
def test_only_a_threshold_makes_a_slower_candidate_fail(judged, threshold, passed):
    assert study_named("compare").passed(judged({"a": 0, "b": 5}, threshold=threshold)) is passed


def test_the_report_plots_loss_against_overhead(judged, cli, suite):
    judged({"a": 10, "b": 30}, {"a": 1, "b": 2}).save("r/one.json")
    assert cli("report", "r").code == 0
    page = (suite / "report.html").read_text()
    assert "Answer loss against overhead" in page
    assert "b, answer loss 2.0" in page.replace("1.9", "2.0")
    assert "Choose a: it has the lowest loss" in page


@pytest.mark.slow
def test_the_pull_request_script(experiment, repository, suite, tmp_path):
    experiment(name="lora/edited")
    commit = repository()
    git(suite, "switch", "-c", "work")
    experiment(DORA | {"target_modules": "all-linear"}, name="lora/edited")
    experiment(IA3, name="ia3/new")
    (python := tmp_path / "python").write_text(PYTHON_WITH_MADE_UP_TIMES)
    python.chmod(0o755)
    environment = os.environ | {"PYTHON": str(python)}
    done = subprocess.run(
        [ROOT / ".github/compare.sh", "main"], env=environment, capture_output=True, text=True
    )
    assert f"lora--edited@{commit[:7]}" in done.stdout, done.stderr
    assert "| ia3--new | adapter |" in done.stdout
    assert (done.returncode, "REGRESSION" in done.stdout) == (1, True)


def test_a_trainers_folder_gives_all_its_checkpoints_and_the_data_is_read_once(
    suite, tiny_model, cli, monkeypatch, step_costs
):
    step_costs(lambda arm: 0)
    for name in ("out", "out/checkpoint-1000", "out/checkpoint-500"):
        (suite / name).mkdir()
        save_adapter(suite / name, tiny_model, LoraConfig())
    (suite / "rows.jsonl").write_text('{"prompt": "Hi"}')
    reads, text_rows = [], dataset.text_rows
    monkeypatch.setattr(dataset, "text_rows", lambda *args: reads.append(1) or text_rows(*args))
    settings = ["dataset=rows.jsonl", "max_new_tokens=2", "num_inference_runs=3"]
    found = cli("compare", "out", *(f"--set={each}" for each in settings), "--json").json()
    assert [c["name"] for c in found["candidates"]] == ["out", "checkpoint-500", "checkpoint-1000"]
    assert (len(reads), found["choice"], "cost the same" in found["advice"]) == (1, None, True)
