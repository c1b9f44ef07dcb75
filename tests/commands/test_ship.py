"""`ship` on tiny models that were really trained."""

import errno
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from chat_models import as_its_readme_says
from checkpoints import edit_config, nudged, write_rows
from support import logits_by_arm, screen_of, slow

from adapterbench import load
from adapterbench.commands.ship import saving
from adapterbench.commands.ship.command import of_experiment
from adapterbench.engines.transformers.arms import transforms
from adapterbench.engines.transformers.arms.sharing import shared_copy
from adapterbench.engines.transformers.passes.gaps import InFloat32
from adapterbench.experiment.loading import load_one
from adapterbench.settings.layers import parse_assignments
from adapterbench.worker.devices import Device
from benchmarks.small_labeller import LABEL_ROWS, plain_matches, train_labeller

IN_TORCH = "--llama-server=none"
FEW_ANSWERS = "--set=answer_samples=3"
FOUR_BITS = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")


@pytest.fixture
def ship(cli, scoring):
    def run(folder, *flags, data=True):
        ran = cli(
            "ship",
            folder,
            *(scoring if data else [*scoring[1:-1], "--set=prompt_tokens=12"]),
            "--json",
            *flags,
        )
        found = ran.json()
        return found | {"code": ran.code, "forms": {f["name"]: f for f in found.get("forms", ())}}

    return run


def skipped(found):
    return {name: form["skipped"] for name, form in found["forms"].items() if form["skipped"]}


@pytest.mark.llama_cpp
def test_every_form_of_a_lora(ship, labellers, cli, suite):
    found = ship(labellers / "good")
    forms = found["forms"]
    assert list(forms) == [
        *("adapter", "merged", "merged-8bit", "merged-4bit", "adapter-on-4bit", "merged-into-4bit"),
        *("rank-4", "rank-2", "gguf-q8_0", "gguf-q4_k_m"),
    ]
    assert (found["code"], skipped(found), found["write_error"]) == (0, {}, None)
    assert [forms[name]["exact_match"] for name in ("adapter", "merged", "gguf-q8_0")] == [1, 1, 1]
    sizes = [
        forms[name]["size_mb"]
        for name in ("adapter", "rank-4", "merged", "merged-8bit", "merged-4bit")
    ]
    assert sizes == sorted(sizes, reverse=True)
    assert forms[found["choice"]]["keeps_quality"] and found["choice"] in found["advice"]
    assert forms["gguf-q4_k_m"]["against"] == "gguf-q8_0"
    assert (found["engine"], found["serve_command"]) == ("transformers", None)
    assert forms[found["smallest"]]["scored_in_full"]
    assert "This table was measured in llama.cpp" in screen_of(load(found["path"]))
    assert cli("report", found["path"], "-o", "r.html").code == 0
    for chart in ("Exact match against overhead", "Exact match against size"):
        assert chart in (suite / "r.html").read_text()


@pytest.mark.replayed
@pytest.mark.parametrize("form", ["merged-4bit", slow("rank-2"), slow("adapter-on-4bit")])
def test_a_written_form_gives_the_measured_answers(ship, labellers, tiny_model, form):
    found = ship(labellers / "good", IN_TORCH, "--write=new/out", f"--form={form}")
    assert found["written"] == str(Path("new/out").resolve())
    assert found["code"] == (1 if found["forms"][form]["keeps_quality"] is False else 0)
    assert (list(found["forms"]), found["written_form"]) == (["adapter", form], form)
    names = as_its_readme_says(Path("new/out"))
    correct = plain_matches(names["model"], names["tokenizer"])
    assert correct == load(found["path"]).generation_info.matches.correct[form]
    assert [file.name for file in Path("new").iterdir()] == ["out"]


def test_a_form_that_loses_the_training_is_never_chosen(ship, labellers, monkeypatch):
    monkeypatch.setitem(
        transforms.TRANSFORMS, "merged_unquantized", lambda adapted, base: base.model
    )
    found = ship(labellers / "good", IN_TORCH)
    assert (found["forms"]["merged"]["keeps_quality"], found["choice"] != "merged") == (False, True)
    assert "Avoid merged" in found["advice"]
    blind = ship(labellers / "good", IN_TORCH, data=False)["forms"]
    assert (blind["merged"]["keeps_quality"], blind["merged-8bit"]["keeps_quality"]) == (
        False,
        True,
    )
    assert blind["merged"]["shift"] == pytest.approx(1, abs=0.3)


def test_a_named_form_that_is_lost_is_written_only_alone_and_never_passes(
    ship, labellers, monkeypatch
):
    for name in ("merged_unquantized", "merged_into_4bit"):
        monkeypatch.setitem(transforms.TRANSFORMS, name, lambda _, base: shared_copy(base.model))
    alone = ship(labellers / "good", "--form=merged", "--write=out")
    assert (alone["code"], alone["written_form"]) == (1, "merged")
    assert "Do not deploy it" in screen_of(load(alone["path"]))
    both = ship(labellers / "good", "--form=merged", "--form=merged-into-4bit", "--write=other")
    assert (both["code"], both["written"], Path("other").exists()) == (1, None, False)


def test_only_the_forms_that_could_be_advised_are_scored_in_full(ship, labellers, monkeypatch):
    monkeypatch.setitem(transforms.TRANSFORMS, "merged_into_4bit", lambda _, base: base.model)
    found = ship(labellers / "good", IN_TORCH)
    forms = found["forms"]
    in_full = {name for name, form in forms.items() if form["scored_in_full"] and form["size_mb"]}
    assert {"adapter", "merged", found["choice"], found["smallest"]} <= in_full
    assert not {"merged-into-4bit", "merged-8bit"} & in_full
    assert forms["merged-into-4bit"]["keeps_quality"] is False
    assert (forms["merged-8bit"]["keeps_quality"], forms["merged-8bit"]["exact_match"]) == (None, 1)
    result = load(found["path"])
    assert set(result.generation_info.matches.correct) == in_full
    assert len(result.generation_info.matches.rows) == 48
    screen = screen_of(result)
    assert "rests on only 16 rows" in screen and "is for transformers" in screen


def test_the_base_answers_every_row_if_the_first_look_shows_no_gain(ship, weak):
    edit_config(weak, lora_alpha=1e-6)
    found = ship(weak, "--form=merged")
    assert len(load(found["path"]).generation_info.matches.correct["base"]) == 48
    assert "does not clearly beat its base" in found["advice"]


def test_a_budget_that_equals_the_default_is_the_users(labellers):
    given = load_one(labellers / "good", parse_assignments(["time_budget_s=18"]))
    assert of_experiment(given).settings.time_budget_s == 18


@pytest.fixture
def weak(labellers, suite):
    """A trained adapter whose effect is as small as the rounding of bfloat16."""
    edit_config(folder := shutil.copytree(labellers / "good", suite / "weak"), lora_alpha=0.02)
    return folder


def test_half_precision_keeps_only_what_lies_within_its_measured_rounding(ship, weak):
    forms = ship(weak, IN_TORCH, "--set=dtype=bfloat16", data=False)["forms"]
    assert forms["merged"]["keeps_quality"] is True
    for name in ("merged-8bit", "merged-4bit", "adapter-on-4bit"):
        assert forms[name]["keeps_quality"] is not True, name


def test_a_form_is_unsure_where_the_rounding_cannot_be_measured(ship, weak, monkeypatch):
    monkeypatch.setattr(InFloat32, "__torch_dispatch__", lambda *_: torch.empty(2**60))
    found = ship(weak, IN_TORCH, "--set=dtype=bfloat16", data=False)
    assert [found["forms"][name]["keeps_quality"] for name in ("merged", "merged-8bit")] == [
        None
    ] * 2
    assert (found["choice"], "not finite" in str(found["warnings"])) == ("adapter", False)


def test_few_examples_and_little_memory(ship, labellers):
    found = ship(labellers / "good", IN_TORCH, "--set=answer_samples=12", "--memory=0.001")
    assert (found["code"], found["choice"]) == (1, None)
    assert found["advice"].startswith("No form keeps the adapter's quality and fits in 0.001 GiB")
    assert "too few examples (12) to tell for merged-8bit" in found["advice"]


def test_forms_that_do_not_fit_together_run_in_groups(ship, labellers, monkeypatch):
    monkeypatch.setattr(Device, "free_bytes", lambda device: 1_700_000)
    found = ship(labellers / "good", IN_TORCH, FEW_ANSWERS)
    assert "groups, each with the base" in " ".join(found["warnings"])
    measured = [form for name, form in found["forms"].items() if not name.startswith("gguf")]
    assert all(None not in (form["overhead_pct"], form["exact_match"]) for form in measured)


def test_a_qlora(ship, labellers, tiny_model):
    found = ship(
        labellers / "good",
        IN_TORCH,
        FEW_ANSWERS,
        "--set=use_4bit=true",
    )
    forms = found["forms"]
    assert "adapter-on-4bit" not in forms
    assert "no such program" in skipped(found)["gguf-q8_0"]
    assert forms["merged-dequantized"]["shift"] < 1e-3 < forms["merged-into-4bit"]["shift"]
    assert (
        forms["merged"]["size_mb"]
        == forms["merged-dequantized"]["size_mb"]
        > forms["adapter"]["size_mb"]
    )


def test_what_does_not_apply_gets_a_line(ship, experiment, tiny_model):
    fresh = ship(experiment(), IN_TORCH, data=False)
    assert "untrained" in skipped(fresh)["rank-4"] and "untrained" in fresh["advice"]
    train_labeller(
        "prefix",
        tiny_model,
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        2,
    )
    prefix = ship("prefix", IN_TORCH, FEW_ANSWERS, "--write=out")
    assert "no weight update to merge" in skipped(prefix)["merged-4bit"]
    assert "cannot convert" in skipped(prefix)["lora"]
    assert (prefix["forms"]["adapter-on-4bit"]["skipped"], prefix["write_error"]) == (None, None)


def test_forms_are_arms_of_any_run(experiment, tiny_model):
    def logits(config, *arms):
        folder = experiment(name=f"x/{config.peft_type.value}", arms=["adapter", *arms])
        base = hf.AutoModelForCausalLM.from_pretrained(tiny_model)
        model = nudged(peft.get_peft_model(base, config))
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.data[:, 3:] = 0
        model.save_pretrained(folder)
        found = logits_by_arm(folder)
        return [torch.allclose(found[arm], found["adapter"], atol=1e-4) for arm in arms]

    assert logits(peft.LoraConfig(use_rslora=True), "rank-3", "rank-2") == [True, False]
    assert logits(peft.LoHaConfig(r=2, target_modules=["q_proj"]), "lora") == [True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "auto_class", "task_type"),
    [
        ("t5", hf.AutoModelForSeq2SeqLM, "SEQ_2_SEQ_LM"),
        ("bert", hf.AutoModelForSequenceClassification, "SEQ_CLS"),
    ],
)
def test_other_tasks(ship, models, suite, model, auto_class, task_type):
    base = auto_class.from_pretrained(models / model)
    # The masked language model has no pooler, so the classifier's adapter must bring one.
    saved_whole = ["pooler"] if model == "bert" else None
    config = peft.LoraConfig(task_type=task_type, modules_to_save=saved_whole)
    nudged(peft.get_peft_model(base, config)).save_pretrained("a")
    rows = [{"prompt": row["prompt"], "completion": n % 3} for n, row in enumerate(LABEL_ROWS[:9])]
    data = f"--set=dataset.name={write_rows(suite / 'd.jsonl', rows)}"
    found = ship("a", data)
    assert ship("a", data, "--write=out", "--form=rank-4")["written"]
    assert (found["write_error"], found["forms"]["merged"]["keeps_quality"]) == (None, True)
    assert found["forms"]["merged-8bit"]["exact_match"] is not None
    assert "cannot build" not in str(skipped(found))


@pytest.mark.replayed
@pytest.mark.parametrize("fault", ["full disk", "other weights"])
def test_nothing_is_left_half_written(ship, labellers, monkeypatch, suite, fault):
    save_form = saving.save_form

    def failing(model, spec, workload, probes, folder):
        save_form(model, spec, workload, probes, folder)
        if fault == "full disk":
            raise OSError(errno.ENOSPC, "No space left on device")
        workload.load_model(quantized=False).save_pretrained(folder)

    monkeypatch.setattr(saving, "save_form", failing)
    found = ship(labellers / "good", IN_TORCH, "--write=new/out", "--form=merged")
    said = "No space left" if fault == "full disk" else "from the measured ones"
    assert (found["code"], found["written"], said in found["write_error"]) == (1, None, True)
    assert (list((suite / "new").iterdir()), found["status"]) == ([], "success")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--write=taken"], "is not empty"),
        (["--write=taken/notes.txt/out"], "no folder that can be written to"),
        (["--write=out", "--form=merged-4bits"], '"merged-4bit"'),
        (["--memory=0"], "give the GiB"),
        (["--set=engine=endpoint"], 'ship takes "transformers"'),
        (["--set=engine=vllm", "--form=merged-4bit"], "in vllm, this adapter has no such form"),
        (['--set=arms=["rank-0"]'], "arms"),
    ],
)
def test_bad_input(ship, labellers, suite, flags, said):
    (suite / "taken").mkdir()
    (suite / "taken/notes.txt").write_text("Mine")
    found = ship(labellers / "good", *flags)
    assert (found["code"], said in found["error"]) == (2, True)
