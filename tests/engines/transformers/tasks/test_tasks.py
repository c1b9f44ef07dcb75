import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import peft
import pytest
import soundfile
import torch
from PIL import Image
from support import ignore, run_here, screen_of
from tiny_models import TASKS
from transformers import GPT2Config

import adapterbench
from adapterbench import InputError
from adapterbench.data.attachments import decode_image, read_image
from adapterbench.engines.transformers.dry_run import validate_all
from adapterbench.engines.transformers.passes.bench import set_up
from adapterbench.engines.transformers.passes.timing import time_once
from adapterbench.experiment.arms import ArmSpec
from adapterbench.experiment.loading import load_one
from adapterbench.storage.comparability import Conditions
from adapterbench.worker.timing.in_process import InProcess
from benchmarks.planted_peft import LORA_LAYER, copy_peft, scaling_the_update

PROMPTS = {"short": ["Hi there", "Go on"]}


def plant_inside(control, module, delay):
    """Returns an arm with a cost in the model itself, which knows nothing of phases."""

    def run(model, request, callbacks):
        with model.get_submodule(module).register_forward_hook(lambda *_: delay(request)):
            return control.run(model, request, callbacks)

    return replace(control, spec=ArmSpec("planted"), run=run)


@pytest.fixture
def task(experiment, models):
    def write(model, adapter=None, **params):
        kind, targets, own = TASKS[model]
        lora = {"peft_type": "LORA", "target_modules": targets, "init_lora_weights": False}
        own = own | {"max_new_tokens": 16} if kind == "forward" else own
        settings = {"task": kind, "num_inference_runs": 1, "prompts": PROMPTS} | own | params
        return experiment(adapter or lora, model=models / model, **settings)

    return write


@pytest.mark.parametrize(
    ("model", "phases", "stages", "compared", "unit"),
    [
        ("t5", ["encoder", "prefill", "decode"], ["prefill", "decode"], "tokens", "tokens"),
        ("vlm", ["vision", "prefill", "decode"], ["prefill", "decode"], "tokens", "tokens"),
        ("whisper", ["encoder", "prefill", "decode"], ["prefill", "decode"], "tokens", "tokens"),
        ("bert", ["forward"], ["forward"], "embeddings", "samples"),
        ("classifier", ["forward"], ["forward"], "labels", "samples"),
        ("vit", ["forward"], ["forward"], "labels", "samples"),
        ("pipeline", ["text_encoding", "denoising", "decoding"], ["call"], "latents", "images"),
    ],
)
def test_every_task_end_to_end(task, cli, suite, model, phases, stages, compared, unit):
    folder = task(model, batch_size=2, arms=["adapter", "merged", "control"], num_inference_runs=2)
    validations = []
    validate_all([load_one(folder)], validations.append)
    assert (validations[0].errors, validations[0].warnings, validations[0].built) == ([], [], True)
    result = run_here(folder)
    info = result.generation_info
    arm = info.arms["adapter"]
    assert list(arm.phases) == phases
    assert sum(own.time for own in arm.phases.values()) == pytest.approx(arm.total_time, rel=1e-4)
    delivered = 2 * (4 if unit == "tokens" else 1)
    assert arm[f"{unit}_per_second"] == pytest.approx(delivered / arm.total_time, rel=1e-4)
    assert list(info.stages) == ["load_dataset", "preprocess_dataset", "load_model", *stages]
    assert all(
        s.time > 0 and s.throughput > 0 and s.peak_ram_memory_mb for s in info.stages.values()
    )
    quality = info.quality
    assert (quality["adapter"].compared, quality["adapter"].unchanged) == (compared, False)
    assert (quality["control"].unchanged, quality["merged"].against_adapter.unchanged) == (
        True,
        True,
    )
    outputs = next(iter(info.by_category.values())).samples[0].generated_text
    assert outputs["control"] == outputs["base"]
    assert f"{unit.capitalize()}/s" in screen_of(result)
    result.save("old.json")
    result.run_info.timestamp = "2030-01-01"
    result.save("new.json")
    assert (
        cli("diff", "old.json", "new.json", "--json").json()["experiments"][0]["status"]
        == "compared"
    )
    assert cli("report", "new.json").code == 0
    assert stages[0] in (suite / "report.html").read_text()


@pytest.mark.parametrize(
    ("model", "module", "phase", "calls"),
    [
        ("vlm", "model.vision_model.post_layernorm", "vision", 1),
        ("vlm", "model.connector", "vision", 1),
        ("t5", "encoder.final_layer_norm", "encoder", 1),
        ("pipeline", "conv_in", "denoising", 3),
        ("pipeline", "conv_out", "denoising", 3),
        ("vit", "classifier", "forward", 1),
    ],
)
def test_a_cost_in_one_part_shows_in_that_part_only(task, model, module, phase, calls):
    now = [0.0]
    with set_up(load_one(task(model, arms=["control"])), ignore) as bench:
        planted = plant_inside(bench.arms[0], module, lambda _: now.append(now[-1] + 1))
        timer = InProcess(clock=lambda: now[-1])
        bench = replace(bench, arms=[*bench.arms, planted], timer=timer)
        generation, _ = time_once(bench, next(iter(bench.requests.values()))[0])
    spent = {
        (name, arm): total
        for name, by_arm in generation.times.items()
        for arm, steps in by_arm.items()
        if (total := sum(map(sum, steps)))
    }
    assert spent == {(phase, "planted"): calls}


def test_first_token_and_language_model_time(task):
    info = run_here(task("vlm", num_beams=2, batch_size=3, image_splitting=False)).generation_info
    arm = info.arms["adapter"]
    vision, prefill, decode = (own.time for own in arm.phases.values())
    assert arm.time_to_first_token == pytest.approx(vision + prefill, rel=1e-4)
    assert arm.language_model_time == pytest.approx(prefill + decode, rel=1e-4)
    assert arm.decode_tokens_per_second == pytest.approx(3 * 3 / decode, rel=1e-4)
    assert (info.stages["decode"].volume, info.overall.generated_tokens) == (3 * 2 * 3, 4)


@pytest.mark.parametrize("part", ["vision_model", "text_model"])
def test_an_adapter_may_sit_on_either_half(task, part):
    adapter = {"peft_type": "LORA", "target_modules": f".*{part}.*q_proj"}
    modules = run_here(task("vlm", adapter)).meta_info.adapted_modules
    assert [part in name for name in modules] == [True, True]


@pytest.mark.parametrize("model", ["t5", "bert"])
def test_prompt_learning_and_quantization(task, model):
    prompt = {"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 4}
    info = run_here(
        task(model, prompt, use_8bit=True, arms=["adapter", "unquantized"])
    ).generation_info
    assert info.arms["unquantized"].size_bytes > info.arms["base"].size_bytes
    assert [info.quality[arm].unchanged for arm in ("adapter", "unquantized")] == [False, False]


def test_batch_sizes_are_categories_and_long_text_is_cut(task):
    result = run_here(task("bert", batch_sizes=[1, 4], prompts={"a": ["word " * 30]}, num_beams=2))
    by_category = result.generation_info.arms["base"].by_category
    rates = [round(own.samples_per_second * own.total_time) for own in by_category.values()]
    assert (list(by_category), rates) == (["a, batch 1", "a, batch 4"], [1, 4])
    warnings = " ".join(result.run_info.warnings)
    assert "cut to 48 tokens" in warnings
    assert "num_beams: has no effect" in warnings


def test_a_trained_classifier_on_a_base_with_no_head(task, models):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForSequenceClassification

    base = AutoModelForSequenceClassification.from_pretrained(models / "bert", num_labels=7)
    config = LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
    get_peft_model(base, config).save_pretrained(folder := task("bert"))
    result = run_here(folder)
    assert result.generation_info.quality["adapter"].compared == "labels"
    assert "no such head" in result.run_info.warnings[0]


def test_own_images(task, suite):
    folder = task("vit", images="pictures")
    (folder / "pictures").mkdir()
    turned = Image.new("RGB", (20, 10))
    turned.getexif()[0x0112] = 6
    turned.save(folder / "pictures/a.JPG", exif=turned.getexif())
    Image.new("RGBA", (9, 9), (0, 0, 0, 0)).save(folder / "pictures/b.png")
    Image.new("I;16", (9, 9), 2**15).save(folder / "pictures/c.png")
    (folder / "pictures/notes.txt").write_text("no image")
    a, b, c = map(decode_image, load_one(folder).attachments["images"])
    assert (a.size, b.getpixel((0, 0)), c.getpixel((0, 0))) == ((10, 20), (255,) * 3, (128,) * 3)
    first = run_here(folder)
    samples = first.generation_info.by_category["images"].samples
    assert [sample.image.split()[0] for sample in samples] == ["a.JPG", "b.png", "c.png"]
    Image.new("RGB", (9, 9)).save(folder / "pictures/b.png")
    second = run_here(folder)
    assert first.run_info.fingerprint != second.run_info.fingerprint
    assert Conditions.of(first).unlike(Conditions.of(second))


def test_a_corrupt_image_is_named(task, cli, suite, tmp_path):
    folder = task("vlm", images=["cut.png", "text.png"])
    Image.effect_noise((99, 99), 50).save(folder / "cut.png")
    assert read_image(folder / "cut.png")
    (folder / "cut.png").write_bytes((folder / "cut.png").read_bytes()[:500])
    (folder / "text.png").write_text("words")
    run = cli(folder)
    assert (run.code, run.err.count("cannot be read as an image")) == (2, 2)
    assert "experiments/lora/tiny/cut.png" in run.err
    Image.new("RGB", (9, 9)).save(tmp_path / "outside.png")
    assert "leads outside the suite" in cli(task("vlm", images=str(tmp_path / "outside.png"))).err


def test_compose(task, models, tiny_model):
    def composed(factor, encoder="vit"):
        parts = {"vision_encoder": str(models / encoder), "language_model": str(tiny_model)}
        return run_here(task("vlm", compose=parts | {"pixel_shuffle_factor": factor}))

    fine, coarse = composed(1), composed(4, "vlm")
    tokens = [
        r.generation_info.by_category["short"].samples[0].prompt_tokens for r in (fine, coarse)
    ]
    assert tokens == [16 + len("Hi there"), 1 + len("Hi there")]
    assert (fine.meta_info.base_weights, fine.generation_info.quality) == ("random", None)
    assert fine.meta_info.model_id.endswith("shuffled by 1")
    with pytest.raises(InputError, match=r"pixel_shuffle_factor: 3 .* \[1, 2, 4\]"):
        composed(3)
    with pytest.raises(InputError, match=r"vision_encoder: .* has no image_size"):
        composed(1, "bert")


@pytest.mark.parametrize("tied", [True, False])
def test_compose_takes_a_language_model_that_is_no_llama(task, models, tiny_model, suite, tied):
    shutil.copytree(tiny_model, gpt := suite / "gpt")
    shape = {"n_embd": 32, "n_layer": 2, "n_head": 2, "vocab_size": 257}
    GPT2Config(**shape, tie_word_embeddings=tied).save_pretrained(gpt)
    parts = {"vision_encoder": str(models / "vit"), "language_model": str(gpt)}
    folder = task("vlm", {"peft_type": "LORA", "target_modules": ["c_attn"]}, compose=parts)
    assert run_here(folder).generation_info.arms["adapter"].decode.overhead_pct is not None
    with set_up(load_one(folder), ignore) as bench:
        model = bench.workload.model
    assert (model.lm_head.weight is model.get_input_embeddings().weight) is tied


def test_a_saved_pipeline_loads_and_lockstep_does_not_mix_the_arms(task, suite):
    with set_up(load_one(task("pipeline")), ignore) as bench:
        pipeline = bench.workload._pipeline
    pipeline.save_pretrained(suite / "saved")
    folder = task(
        "pipeline", model_id=str(suite / "saved"), random_weights=False, images_per_prompt=2
    )
    with set_up(load_one(folder), ignore) as bench:
        _, outputs = time_once(bench, bench.requests["short"][0])
    noise = torch.Generator().manual_seed(42)
    alone = pipeline("Hi there", 32, 32, 3, num_images_per_prompt=2, generator=noise).images
    assert [image.tobytes() for image in outputs["base"]] == [image.tobytes() for image in alone]
    assert outputs["adapter"][0].tobytes() != alone[0].tobytes()


def test_a_pipeline_may_not_name_a_module_to_import(task, models, suite):
    index = shutil.copytree(models / "pipeline", suite / "own") / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"vae": ["this", "d"]}))
    with pytest.raises(InputError, match="no class of diffusers or transformers"):
        run_here(task("pipeline", model_id=str(index.parent), random_weights=False))


@pytest.mark.parametrize(
    ("model", "params", "message"),
    [
        ("t5", {"task": "text-generation"}, "is not a model for text-generation"),
        ("whisper", {"task": "forward"}, "no classifier or embedding model"),
        ("t5", {"task": "text-to-image"}, "no diffusers pipeline"),
        ("pipeline", {"image_size": 30}, "image_size: the pipeline refuses"),
        ("pipeline", {"use_4bit": True}, "use_4bit: a diffusion pipeline"),
        ("vit", {"adapter": {"peft_type": "P_TUNING", "num_virtual_tokens": 2}}, "takes none"),
        ("t5", {"compose": {"vision_encoder": "a", "language_model": "b"}}, "needs the task"),
    ],
)
def test_bad_input(task, model, params, message):
    with pytest.raises(InputError, match=message):
        run_here(task(model, **params))


def test_a_missing_extra_names_its_command(task, monkeypatch):
    monkeypatch.setattr(
        "adapterbench.engines.transformers.tasks.text_to_image.find_spec", lambda name: None
    )
    with pytest.raises(InputError, match=r"pip install '\.\[diffusion\]'"):
        run_here(task("pipeline"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "phase"),
    [("t5", "encoder"), ("vlm", "vision"), ("classifier", "forward"), ("pipeline", "denoising")],
)
def test_every_task_can_be_explained_and_served(task, model, phase):
    # PEFT takes each tile of an image for a row of the batch.
    whole = {"image_splitting": False} if model == "vlm" else {}
    brief = {"prompts": {"short": ["Hi there"]}, "num_inference_runs": 2}
    folder = task(model, adapter_counts=[1, 2], **brief, **whole)
    result = run_here(folder, "explain")
    split = result.explanation.phases[phase]
    assert split.extra_per_unit.flops > 0 and split.by_module_type and split.by_layer
    assert result.explanation.remedies["merged"].gain_ci_pct
    assert "What the adapter adds" in screen_of(result, model)

    result = run_here(folder, "serving")
    skipped = [own.skipped for own in result.serving.loaded[1].operations.values() if own.skipped]
    assert ["modules_to_save" in reason for reason in skipped] == [True] * (model == "classifier")
    assert result.serving.merging.saved_time_ci
    mixed = result.serving.mixed_batch
    if model == "pipeline":
        assert "passes no arguments on to the model" in screen_of(result, model)
    else:
        assert mixed.skipped is None
        assert mixed.against_alone.unchanged and not mixed.against_uniform.unchanged


@pytest.mark.slow
@pytest.mark.parametrize("model", TASKS)
def test_every_task_can_be_compared(task, suite, model):
    first = shutil.copytree(task(model, num_inference_runs=2), suite / "first")
    config = json.loads((first / "adapter_config.json").read_text()) | {"use_dora": True}
    result = adapterbench.compare([first, task(model, config, num_inference_runs=2)])
    lora, dora = result.comparison.candidates
    assert (lora.method, dora.method, dora.error) == ("LORA", "DORA", None)
    assert dora.change_ci_pct and dora.adapter_size_mb > lora.adapter_size_mb
    assert result.comparison.advice in screen_of(result)


def test_the_answer_loss_of_an_encoder_decoder_is_its_own_loss(task, models):
    from transformers import AutoTokenizer, T5ForConditionalGeneration

    folder = task("t5", prompts_file=None, dataset="d.jsonl")
    (folder / "d.jsonl").write_text('{"prompt": "Hi there", "completion": "Go on"}')
    batch = AutoTokenizer.from_pretrained(models / "t5")(
        "Hi there", text_target="Go on", return_tensors="pt"
    )
    expected = T5ForConditionalGeneration.from_pretrained(models / "t5")(**batch).loss.item()
    assert run_here(folder).generation_info.quality["base"].answer_loss == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.parametrize(("model", "lengths"), [("t5", {40}), ("bert", {40}), ("vlm", None)])
def test_prompt_tokens_in_other_tasks(task, model, lengths):
    result = run_here(task(model, prompt_tokens=40))
    if lengths:
        samples = result.generation_info.by_category["40 tokens"].samples
        assert {sample.prompt_tokens for sample in samples} == lengths
    else:
        assert "prompt_tokens: has no effect" in result.run_info.warnings[0]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["t5", "vlm", "classifier", "pipeline"])
def test_every_task_shows_a_change_to_peft(task, cli, tmp_path, model):
    new = copy_peft(tmp_path / "new", {LORA_LAYER: scaling_the_update(1.02)})
    folder, old = task(model, prompts={"short": ["Hi there"]}), Path(peft.__file__).parent
    [change] = cli("versions", folder, "--old", old, "--new", new, "--json").json()["experiments"]
    assert (change["outputs_equal"], change["outputs"]["merged"]["unchanged"]) == (False, True)
    assert change["phases"] and not change["error"]


def write_clip(path, seconds=1.0, rate=16000, channels=1, pitch=440):
    wave = np.sin(2 * np.pi * pitch * np.arange(int(seconds * rate)) / rate) / 2
    soundfile.write(path, np.stack([wave] * channels, axis=1), rate)


def test_own_audio_at_any_rate_reaches_the_encoder(task):
    folder = task("whisper", audio="clips")
    (folder / "clips").mkdir()
    write_clip(folder / "clips/a.wav")
    write_clip(folder / "clips/b.flac", rate=44100, channels=2)
    write_clip(folder / "clips/c.WAV", seconds=31, rate=8000, pitch=2000)
    events = []
    with set_up(load_one(folder), events.append) as bench:
        requests = bench.requests["audio"]
    assert [request.prompt.audio.split()[0] for request in requests] == ["a.wav", "b.flac", "c.WAV"]
    loudest = [int(r.payload.inputs["input_features"][0, :, 50].argmax()) for r in requests]
    assert loudest[0] == loudest[1] < loudest[2]
    assert "c.WAV lasts 31 s. The model reads its first 30 s." in str(events)


@pytest.mark.parametrize(
    ("write", "problem"),
    [
        (lambda path: path.write_text("no sound"), "cannot be read as audio"),
        (lambda path: write_clip(path, seconds=0), "holds no sound"),
        (lambda path: None, "no such file"),
    ],
)
def test_bad_audio_is_named(task, write, problem):
    folder = task("whisper", audio="a.wav")
    write(folder / "a.wav")
    with pytest.raises(InputError, match=f"a.wav.*{problem}"):
        load_one(folder)
