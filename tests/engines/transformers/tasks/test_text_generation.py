import shutil

import pytest
import torch
from support import ignore, run_here
from transformers import AutoModelForCausalLM, AutoTokenizer, Cache, GenerationConfig

from adapterbench.engines.transformers.passes.bench import set_up
from adapterbench.engines.transformers.passes.timing import time_once
from adapterbench.engines.transformers.tasks import steps
from adapterbench.engines.transformers.tensors import unwrapped
from adapterbench.errors import InputError
from adapterbench.experiment.loading import load_one
from adapterbench.settings.layers import parse_assignments
from benchmarks.small_model import LORA, PREFIX, save_small_model


def first_sample(result):
    return result.generation_info.by_category["short"].samples[0]


@pytest.mark.parametrize("pairing", ["step", "run"])
@pytest.mark.parametrize("tokens", [1, 2, 3])
def test_n_tokens_are_one_prefill_and_the_rest_decode(experiment, tokens, pairing):
    result = run_here(experiment(max_new_tokens=tokens, pairing=pairing))
    assert len(first_sample(result).individual_runs) == 2
    steps = first_sample(result).individual_runs[0].step_times
    assert len(steps["prefill"]["merged"]) == 1
    assert len(steps.get("decode", {}).get("merged", [])) == tokens - 1
    arm = result.generation_info.arms["adapter"]
    assert arm.overhead_ci_pct[0] < arm.overhead_pct < arm.overhead_ci_pct[1]
    for figure in (arm.decode, arm.time_per_output_token, arm.time_per_output_token_percentiles):
        assert (figure is None) is (tokens == 1)


def test_the_text_is_that_of_a_plain_generate(experiment, tiny_model):
    result = run_here(experiment(LORA | {"init_lora_weights": False, "lora_alpha": 900}))
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    ids = tokenizer("Hi there", return_tensors="pt").input_ids
    output = AutoModelForCausalLM.from_pretrained(tiny_model).generate(ids, max_new_tokens=4)
    text = first_sample(result).generated_text
    assert text["base"] == tokenizer.decode(output[0, ids.shape[1] :])
    assert text["base"] != text["adapter"] == text["merged"]


def test_the_checkpoint_cannot_stop_early_sample_or_drop_the_cache(
    experiment, tiny_model, tmp_path
):
    eager = shutil.copytree(tiny_model, tmp_path / "eager")
    wishes = {"eos_token_id": list(range(257)), "use_cache": False}
    GenerationConfig(do_sample=True, temperature=9.0, **wishes).save_pretrained(eager)
    config = AutoModelForCausalLM.from_pretrained(eager).config
    config.update(wishes)
    config.save_pretrained(eager)
    with set_up(load_one(experiment(model=eager)), ignore) as bench:
        fed = []
        embeddings = bench.arms[0].model.get_input_embeddings()
        embeddings.register_forward_pre_hook(lambda module, args: fed.append(args[0].shape[1]))
        generation, outputs = time_once(bench, bench.requests["short"][0])
    assert (generation.steps, fed) == (4, [8, 1, 1, 1])
    assert torch.equal(outputs["base"], outputs["adapter"])


@pytest.mark.parametrize("params", [{"num_beams": 3}, {"do_sample": True, "top_k": 5}])
def test_generation_params_by_category(experiment, params):
    own = {"short": {"max_new_tokens": 6, **params}}
    categories = run_here(experiment(category_generation_params=own)).generation_info.by_category
    assert [category.metrics.generated_tokens for category in categories.values()] == [6, 4]
    assert params.items() <= categories["short"].generation_params.items()


@pytest.mark.parametrize("adapter", [LORA | {"init_lora_weights": False}, PREFIX])
def test_a_padded_batch_gives_each_prompt_its_own_output(experiment, tmp_path, adapter):
    # Large weights make the output depend on every position.
    model = save_small_model(tmp_path / "lively", num_hidden_layers=2, initializer_range=0.5)
    options = {"model": model, "prompts": {"short": ["Hi", "A longer one than that", "Go on"]}}
    alone, batched = (run_here(experiment(adapter, batch_size=n, **options)) for n in (1, 4))
    samples = [result.generation_info.by_category["short"].samples for result in (alone, batched)]
    assert [s.generated_text for s in samples[0]] == [s.generated_text for s in samples[1]]
    assert len({s.generated_text["base"] for s in samples[0]}) == 3
    assert [(s.prompt_tokens, s.padded_tokens) for s in samples[1]] == [(2, 22), (22, 22), (5, 22)]
    arm = batched.generation_info.arms["adapter"]
    assert arm.tokens_per_second == pytest.approx(4 * 4 / arm.total_time, rel=1e-4)
    assert batched.generation_info.quality == alone.generation_info.quality


@pytest.mark.parametrize(
    "settings", [{"attn_implementation": "eager"}, {"cache_implementation": "static"}]
)
def test_attention_and_cache_reach_every_arm(experiment, settings):
    seen = set()

    def look(module, args, kwargs):
        caches = [type(value).__name__ for value in kwargs.values() if isinstance(value, Cache)]
        seen.add((module.config._attn_implementation, *caches))

    with set_up(load_one(experiment(**settings)), ignore) as bench:
        for arm in bench.arms:
            unwrapped(arm.model).model.register_forward_pre_hook(look, with_kwargs=True)
        time_once(bench, bench.requests["short"][0])
    static = "cache_implementation" in settings
    assert seen == {("sdpa", "StaticCache") if static else ("eager", "DynamicCache")}


def test_beams_for_all_categories_but_one(experiment):
    own = {"long": {"num_beams": 1}}
    with set_up(load_one(experiment(num_beams=3, category_generation_params=own)), ignore) as bench:
        rows = []
        embeddings = bench.arms[0].model.get_input_embeddings()
        embeddings.register_forward_pre_hook(lambda module, args: rows.append(len(args[0])))
        for group in bench.requests.values():
            time_once(bench, group[0])
    assert rows == [3] * 4 + [1] * 4


def test_random_weights_need_only_a_config(experiment, tiny_model, tmp_path):
    (tmp_path / "shape").mkdir()
    shutil.copy(tiny_model / "config.json", tmp_path / "shape")
    result = run_here(experiment(model=tmp_path / "shape", random_weights=True))
    assert result.meta_info.base_weights == "random"
    assert result.generation_info.quality is None
    assert first_sample(result).prompt_tokens == 2
    assert "no tokenizer" in result.run_info.warnings[0]
    with pytest.raises(InputError, match=r"model_id: .* cannot be loaded"):
        run_here(experiment(model=tmp_path / "shape"))


def test_a_prompt_is_cut_to_fit_with_output_and_virtual_tokens(experiment):
    result = run_here(experiment(PREFIX, prompts={"short": ["x" * 300, "fits"]}))
    samples = result.generation_info.by_category["short"].samples
    assert [(s.prompt_tokens, s.cut_from_tokens) for s in samples] == [(232, 300), (4, None)]
    assert '1 of 2 "short" prompts were cut to 232 tokens' in result.run_info.warnings[0]


@pytest.mark.parametrize(("pairing", "count"), [("step", 3), ("run", 1)])
@pytest.mark.parametrize("adapter", [LORA, PREFIX])
def test_steps_larger_than_the_cache_are_sliced(
    experiment, tmp_path, monkeypatch, adapter, pairing, count
):
    model = save_small_model(tmp_path / "deep", num_hidden_layers=6)
    brief = {"prompts": {"short": ["Hi there"]}, "num_inference_runs": 1, "quality": False}
    folder = experiment(adapter, model=model, pairing=pairing, **brief)
    whole = first_sample(run_here(folder))
    assert whole.individual_runs[0].slice_times is None
    # A block of this model holds 148 KB, so two of them now outgrow the cache.
    monkeypatch.setattr(steps, "_ASSUMED_CACHE", 1)
    monkeypatch.setattr(steps, "cpu_cache_bytes", lambda: 200_000)
    assert first_sample(run_here(folder)).generated_text == whole.generated_text
    with set_up(load_one(folder), ignore) as bench:
        generation, _ = time_once(bench, bench.requests["short"][0])
    assert [len(step) for step in generation.times["decode"]["adapter"]] == [count] * 3


@pytest.mark.parametrize("adapter", [LORA, PREFIX])
def test_a_block_is_cut_between_the_parts_that_outgrow_the_cache(
    experiment, tmp_path, monkeypatch, adapter
):
    folder = experiment(adapter, model=save_small_model(tmp_path / "m", num_hidden_layers=3))
    monkeypatch.setattr(steps, "_ASSUMED_CACHE", 1)
    monkeypatch.setattr(steps, "cpu_cache_bytes", lambda: 10_000)
    with set_up(load_one(folder), ignore) as bench:
        request = bench.requests["short"][0]
        generation, _ = time_once(bench, request)
    cuts = {cut for cut in request.payload.splits["prefill"].after if cut.startswith("1")}
    parts = ["self_attn.q_proj", "self_attn", "mlp.gate_proj", "mlp.up_proj"]
    assert cuts == {"1", *(f"1.{part}" for part in parts)}
    assert {len(steps[0]) for steps in generation.times["prefill"].values()} == {3 * 5 + 1}


def test_arms_with_unequal_numbers_of_blocks_are_not_sliced(experiment, finely_sliced):
    folder = experiment(LORA | {"layer_replication": [[0, 2], [0, 2]]})
    with set_up(load_one(folder), ignore) as bench:
        assert bench.requests["short"][0].payload.splits["prefill"].after == ()


@pytest.mark.parametrize("length", [1, 200])
def test_prompts_of_an_exact_length(experiment, length):
    folder = experiment(category_generation_params={"long": {"max_new_tokens": 9}})
    with set_up(load_one(folder, parse_assignments([f"prompt_tokens={length}"])), ignore) as bench:
        [(category, requests)] = bench.requests.items()
    assert category == f"{length} tokens"
    assert [r.payload.inputs["input_ids"].shape for r in requests] == [(1, length)] * 3
    assert len({request.prompt.prompt for request in requests}) > 1


def test_an_exact_length_includes_the_chat_template_and_is_never_cut(
    experiment, tiny_model, tmp_path
):
    model = shutil.copytree(tiny_model, tmp_path / "chat")
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = "[u]{{ messages[0].content }}[a]"
    tokenizer.save_pretrained(model)
    chat = {"model": model, "chat_template": True}
    sample = (
        run_here(experiment(prompt_tokens=10, **chat))
        .generation_info.by_category["10 tokens"]
        .samples[0]
    )
    assert (sample.prompt, sample.prompt_tokens) == ("[u]Hi t[a]", 10)
    for length, message in ((6, "chat template take 6"), (253, "has room for 252")):
        with pytest.raises(InputError, match=f"prompt_tokens: .*{message}"):
            run_here(experiment(prompt_tokens=length, **chat))
