"""`training`, `compare --training` and `versions --training`, with real steps on tiny models."""

import copy
import itertools
import json
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from checkpoints import save_adapter
from support import as_study, ignore, run_here, screen_of

from adapterbench import InputError, load
from adapterbench.engines.transformers.arms.trainee import Trainee
from adapterbench.engines.transformers.passes import training
from adapterbench.engines.transformers.passes.bench import set_up
from adapterbench.runner import dropping_what_does_not_fit
from adapterbench.runner.supervisor import supervise
from adapterbench.schema.events import OutOfMemory
from adapterbench.worker.devices import Device
from adapterbench.worker.timing.in_process import InProcess
from adapterbench.worker.timing.turns import StepCallbacks
from benchmarks.planted_peft import LORA_LAYER, copy_peft, in_forward
from benchmarks.small_model import DORA, LORA, PREFIX
from benchmarks.training import plain_peak_mb

ADALORA = {"peft_type": "ADALORA", "total_step": 6, "init_r": 4, "target_r": 1, "tfinal": 2}
ADALORA |= {"target_modules": ["q_proj"]}
# The output stays as it is, and the gradients do not.
STEEPER = """
def _forward(self, *args, _forward=Linear.forward, **kwargs):
    output = _forward(self, *args, **kwargs)
    return output + 0.5 * (output - output.detach())

Linear.forward = _forward
"""


@pytest.fixture
def brief(experiment):
    quick = {"sequence_length": 24, "num_inference_runs": 1}
    return lambda *adapter, **settings: experiment(*adapter, **quick | settings)


def test_the_command_and_its_report(brief, cli, suite, tiny_model):
    ran = cli("training", brief(arms=["control"], batch_size=2), "--json")
    [result] = ran.json()["results"]
    assert (ran.code, Path(result["path"]).name) == (0, "lora--tiny.training.json")
    adapter, full, control = result["training"]["arms"].values()
    assert [arm["against"] for arm in (adapter, full, control)] == ["full", None, "adapter"]
    assert list(adapter["phases"]) == ["forward", "backward", "optimizer"]
    assert adapter["step_time"] == pytest.approx(
        sum(p["time"] for p in adapter["phases"].values()), rel=1e-4
    )
    assert adapter["tokens_per_second"] == pytest.approx(48 / adapter["step_time"], rel=1e-4)
    assert adapter["change_pct"] == pytest.approx(
        100 * (adapter["step_time"] / full["step_time"] - 1), abs=0.01
    )
    assert adapter["losses"] == control["losses"] != full["losses"]
    for arm in (adapter, full):
        mib = 4 * arm["trainable_params"] / 2**20
        assert sum(arm["memory"].values()) == pytest.approx(arm["peak_memory_mb"], abs=0.01)
        sizes = [arm["memory"]["gradients"], arm["memory"]["optimizer_state"], arm["checkpoint_mb"]]
        assert sizes == pytest.approx([mib, 2 * mib, mib], abs=0.002)
    assert "A training step of the adapter takes" in screen_of(load(result["path"]))
    assert cli("report", result["path"], "-o", "r.html").code == 0
    assert "What fills the memory?" in (suite / "r.html").read_text()


@pytest.mark.parametrize(
    "settings",
    [{}, {"gradient_checkpointing": True}, {"gradient_accumulation_steps": 2, "optimizer": "sgd"}],
)
def test_peaks_are_those_of_a_plain_loop(brief, tiny_model, settings):
    arms = run_here(brief(batch_size=4, sequence_length=64, **settings), "training").training.arms
    base = hf.AutoModelForCausalLM.from_pretrained(tiny_model)
    lora = peft.get_peft_model(copy.deepcopy(base), peft.get_peft_config(LORA))
    for name, model in (("adapter", lora), ("full", base)):
        plain = plain_peak_mb(model, torch.ones(4, 64, dtype=torch.long), **settings)
        assert arms[name].peak_memory_mb == pytest.approx(plain, rel=0.05)


def test_steps_are_those_of_a_plain_loop_on_the_users_text(brief, suite, tiny_model):
    folder = brief(prompts_file=None, dataset="rows.jsonl", sequence_length=8)
    (folder / "rows.jsonl").write_text(json.dumps({"prompt": "Tide:", "completion": " up"}))
    losses = run_here(folder, "training").training.arms["full"].losses
    model = hf.AutoModelForCausalLM.from_pretrained(tiny_model)
    ids = hf.AutoTokenizer.from_pretrained(tiny_model)("Tide: up", return_tensors="pt").input_ids
    optimizer, plain = torch.optim.AdamW(model.parameters(), 1e-5), []
    for _ in range(3 + len(losses)):
        (loss := model(input_ids=ids, labels=ids).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        plain.append(loss.item())
    assert losses == pytest.approx(plain[3:], abs=1e-4)
    assert losses[-1] < losses[0] - 1e-3


@pytest.mark.parametrize(
    ("model", "adapter", "settings"),
    [
        ("t5", {"target_modules": ["q", "v"]}, {"autocast": "bf16", "optimizer": "adafactor"}),
        ("classifier", {"target_modules": ["query"]}, {"optimizer": "adamw_fused"}),
        ("bert", {"target_modules": ["query"], "task_type": "TOKEN_CLS"}, {"autocast": "fp16"}),
        ("vit", {"target_modules": "all-linear"}, {}),
        (None, PREFIX, {}),
        (None, {"peft_type": "P_TUNING", "num_virtual_tokens": 4, "encoder_hidden_size": 8}, {}),
        (None, LORA | {"bias": "all", "modules_to_save": ["norm"]}, {}),
    ],
)
def test_other_models_and_methods(brief, models, tiny_model, model, adapter, settings):
    base = models / model if model else tiny_model
    folder = brief({"peft_type": "LORA"} | adapter, model=base, **settings)
    arms = run_here(folder, "training").training.arms
    assert 0 < arms["adapter"].trainable_params < arms["full"].trainable_params
    assert len(arms["adapter"].losses) == len(arms["full"].losses) == 4


def test_a_four_bit_base_trains_the_adapter_alone(brief):
    result = run_here(brief(use_4bit=True), "training")
    assert (result.training.arms["adapter"].against, result.training.steps) == (None, 4)
    assert "Full fine-tuning was not timed: a quantized base" in screen_of(result)


def test_adalora_prunes_its_ranks(brief):
    with set_up(as_study(brief(ADALORA), "training"), ignore) as bench, torch.enable_grad():
        learner = training.Learner(bench.arms[1], bench)
        for request in bench.requests["step"]:
            learner.step(request, StepCallbacks())
    kept = [p.count_nonzero() for name, p in learner.trainee.trainable.items() if "lora_E" in name]
    assert sum(kept) == 2


def test_weights_that_should_move_or_should_not(brief, monkeypatch):
    with pytest.raises(InputError, match="Try it without gradient_checkpointing"):
        run_here(brief(PREFIX, gradient_checkpointing=True), "training")
    with monkeypatch.context() as patched:
        patched.setattr("adapterbench.engines.transformers.arms.trainee._ADAPTER_RATE", 0)
        with pytest.raises(InputError, match="No trainable weight of adapter moved"):
            run_here(brief(), "training")
    step = Trainee.step

    def careless(self, *arguments):
        next(self.model.parameters()).data += 0.01
        return step(self, *arguments)

    with monkeypatch.context() as patched:
        patched.setattr(Trainee, "step", careless)
        with pytest.raises(RuntimeError, match="frozen weights of adapter changed"):
            run_here(brief(), "training")
    monkeypatch.setattr(training, "owning_what_it_trains", lambda model: model)
    with pytest.raises(RuntimeError, match="full would train weights of adapter"):
        run_here(brief(), "training")


@pytest.mark.parametrize(
    ("greedy", "other", "code"), [("full", "adapter", 0), ("adapter", "full", 1)]
)
def test_an_arm_that_runs_out_of_memory(brief, cli, monkeypatch, greedy, other, code):
    weigh = training.Learner.weigh
    monkeypatch.setattr(
        training.Learner,
        "weigh",
        lambda self: torch.empty(2**60) if self.arm.name == greedy else weigh(self),
    )
    ran = cli("training", brief(), "--json")
    arms = load(ran.json()["results"][0]["path"]).training.arms
    assert (ran.code, arms[greedy].out_of_memory, arms[greedy].step_time) == (code, True, None)
    assert min(arms[other].step_time, arms[other].peak_memory_mb) > 0


def test_a_worker_that_is_killed_for_an_arm(brief):
    calls, events = [], []

    def run(experiment, report, verbose):
        calls.append([arm.name for arm in experiment.arms[1:] if not arm.skipped])
        if len(calls) > 1:
            return None
        return supervise("jobs:killed_in_full_fine_tuning", None, report, verbose, 60)

    assert not dropping_what_does_not_fit(run, as_study(brief(), "training"), events.append, False)
    assert calls == [["adapter", "full"], ["adapter"]]
    assert events[-1] == OutOfMemory("full", "it ran out of memory")


def test_full_fine_tuning_that_cannot_fit_is_not_tried(brief, monkeypatch):
    monkeypatch.setattr(Device, "free_bytes", lambda self: 1000)
    full = run_here(brief(), "training").training.arms["full"]
    assert (full.out_of_memory, "0.0 are free" in full.skipped) == (True, True)


def test_bad_input(brief, cli, models):
    assert "context has room for 256" in cli("training", brief(sequence_length=300)).err
    assert 'training needs "transformers"' in cli("training", brief(engine="llama.cpp")).err
    assert "task: training takes" in cli("training", brief(model=models / "whisper")).err
    embedder = LORA | {"target_modules": ["query"], "task_type": "FEATURE_EXTRACTION"}
    assert "has no loss" in cli("training", brief(embedder, model=models / "bert")).err
    assert (
        "num_beams: has no effect on training" in cli("training", brief(), "--set=num_beams=2").err
    )
    assert "optimizer: has an effect only on training" in cli(brief(), "--set=optimizer=sgd").err


def test_compare(brief, cli, tiny_model):
    trained = save_adapter(brief(name="lora/trained"), tiny_model, peft.LoraConfig(r=2))
    stuck = brief(LORA | {"target_modules": ["nothing"]}, name="lora/stuck")
    found = cli(
        "compare", trained, brief(DORA, name="dora/tiny"), stuck, "--training", "--json"
    ).json()
    lora, dora, failed = found["candidates"]
    times = [found["training"]["arms"][c["name"]]["step_time"] for c in (lora, dora)]
    assert dora["change_pct"] == pytest.approx(100 * (times[1] / times[0] - 1), abs=0.01)
    assert (lora["change_pct"], bool(failed["error"])) == (0, True)
    assert found["path"].endswith("+training.compare.json")
    assert "Change in time" in screen_of(load(found["path"]))


def test_versions_compares_the_gradients(brief, cli, tmp_path):
    new = copy_peft(tmp_path / "new", {LORA_LAYER: STEEPER})
    folders = [brief(LORA | {"lora_dropout": 0.2}), brief(PREFIX, name="prefix/tiny")]
    ran = cli(
        "versions",
        *folders,
        "--old",
        copy_peft(tmp_path / "old"),
        "--new",
        new,
        "--training",
        "--json",
    )
    lora, prefix = ran.json()["experiments"]
    assert (ran.code, lora["gradients_equal"], prefix["gradients_equal"]) == (1, False, True)
    assert lora["outputs"]["loss"]["unchanged"]
    assert "the gradients changed for the same weights" in lora["reasons"]
    assert list(prefix["phases"]) == ["forward", "backward", "optimizer"]


@pytest.mark.slow
def test_gradients_that_are_no_longer_numbers_are_a_regression(brief, cli, tmp_path):
    spoiling = in_forward(
        "if result.requires_grad: result.register_hook(lambda gradient: gradient * torch.nan)"
    )
    sides = ["--old", Path(peft.__file__).parent, "--new"]
    new = copy_peft(tmp_path / "new", {LORA_LAYER: spoiling})
    ran = cli("versions", brief(), *sides, new, "--training", "--json")
    [lora] = ran.json()["experiments"]
    assert (ran.code, lora["gradients_equal"], lora["regression"]) == (1, False, True), lora


def test_a_drift_is_warned_of_as_in_a_run(brief, monkeypatch):
    readings = itertools.count()
    slowing = InProcess(clock=lambda: next(readings) ** 2 / 1000)
    monkeypatch.setattr(
        "adapterbench.engines.transformers.passes.bench.InProcess", lambda _: slowing
    )
    [warning] = run_here(brief(num_inference_runs=2), "training").run_info.warnings
    assert warning.startswith("The step time of adapter drifted by +")


def test_a_four_bit_base_is_prepared_as_pefts_recipe_does(brief):
    half, whole = (
        run_here(brief(use_4bit=True, dtype=dtype), "training").training.arms["adapter"]
        for dtype in ("bfloat16", "float32")
    )
    assert half.memory["weights"] == whole.memory["weights"]


@pytest.mark.slow
@pytest.mark.parametrize("coarse", [{"dtype": "bfloat16"}, {"autocast": "bfloat16"}])
def test_half_precision_hides_no_change_to_the_gradients(brief, cli, tmp_path, coarse):
    new = copy_peft(tmp_path / "new", {LORA_LAYER: STEEPER.replace("0.5", "0.005")})
    sides = ("--old", Path(peft.__file__).parent, "--new", new)
    [lora] = cli("versions", brief(**coarse), *sides, "--training", "--json").json()["experiments"]
    assert (lora["gradients_equal"], lora["outputs"]["loss"]["unchanged"]) == (False, True)


def test_frozen_weights_may_change_their_order(brief):
    """As they do under a LoRA on fused experts."""
    with set_up(as_study(brief(), "training"), ignore) as bench, torch.enable_grad():
        learner = training.Learner(bench.arms[1], bench)
        layer = learner.trainee.model.get_base_model().model.layers[0]
        layer._modules["self_attn"] = layer._modules.pop("self_attn")
        learner.require_frozen_weights()
        layer.mlp.up_proj.weight.data = layer.mlp.up_proj.weight.data + 1
        with pytest.raises(RuntimeError, match="frozen weights"):
            learner.require_frozen_weights()
