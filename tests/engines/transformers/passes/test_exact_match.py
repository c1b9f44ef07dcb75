"""Exact match and forgetting against plain scripts, and the gates that read them."""

import shutil

import peft
import pytest
import torch
import transformers as hf
from checkpoints import nudged, write_rows
from support import QUICK, screen_of, without_ram

import adapterbench
from adapterbench.engines.transformers.tasks import answering
from benchmarks.small_labeller import LABEL_ROWS, plain_matches, train_labeller

BRIEF = QUICK | {"num_inference_runs": 1, "max_new_tokens": 2}


def run(folder, data, **settings):
    return adapterbench.run(folder, dataset={"name": data, "num_samples": 1}, **BRIEF | settings)


def loaded(base, folder, auto_class=hf.AutoModelForCausalLM):
    model = peft.PeftModel.from_pretrained(auto_class.from_pretrained(base), folder).eval()
    return model, hf.AutoTokenizer.from_pretrained(base)


@pytest.mark.replayed
def test_a_run_gives_what_a_plain_script_does(labellers, tiny_model):
    result = run(labellers / "worse", labellers / "eval.jsonl")
    info, expected = result.generation_info, plain_matches(*loaded(tiny_model, labellers / "worse"))
    assert info.matches.correct == {"base": [0] * 48, "adapter": expected, "merged": expected}
    adapter = info.quality["adapter"]
    assert adapter.exact_match == adapter.exact_match_change == pytest.approx(2 / 3, abs=1e-6)
    assert 0.5 < adapter.exact_match_change_ci[0] < adapter.exact_match_change_ci[1] < 0.8
    screen = screen_of(result)
    assert "It gets 32 of 48 answers exactly right" in screen
    assert '"00 c:" got "up", and should get "no"' in screen


@pytest.mark.parametrize("method", [peft.LoraConfig, peft.PromptTuningConfig])
def test_generating_in_batches_changes_no_answer(method, tiny_model, suite):
    """Each row's answer is what the model gives alone."""
    options = {"num_virtual_tokens": 3} if method is peft.PromptTuningConfig else {}
    base = hf.AutoModelForCausalLM.from_pretrained(tiny_model)
    nudged(peft.get_peft_model(base, method(task_type="CAUSAL_LM", **options))).save_pretrained("a")
    model, tokenizer = loaded(tiny_model, "a")
    rows = [{"prompt": "So " * n + "why", "completion": " no"} for n in (0, 1, 1, 5, 9)]
    result = run("a", write_rows(suite / "d.jsonl", rows), answer_max_tokens=7)
    found = result.generation_info.matches.wrong["adapter"]
    for row, wrong in zip(rows, found, strict=True):
        inputs = tokenizer(row["prompt"], return_tensors="pt", return_token_type_ids=False)
        made = model.generate(**inputs, max_new_tokens=7)[0, len(row["prompt"]) :]
        assert wrong.given == tokenizer.decode(made).strip().partition("\n")[0].strip()


def test_a_chat_answer_ends_with_its_turn(tiny_model, suite):
    model = shutil.copytree(tiny_model, suite / "chat")
    tokenizer = hf.AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.content if m.role == 'user' else ' ' + m.content + ';' }}"
        "{% endfor %}"
    )
    tokenizer.save_pretrained(model)
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    train_labeller("a", model, config, labels={"a": "up;", "b": "on;", "c": "no!"})
    rows = [row | {"completion": row["completion"].strip()} for row in LABEL_ROWS]
    result = run("a", write_rows(suite / "d.jsonl", rows), chat_template=True)
    assert result.generation_info.matches.correct["adapter"] == [1, 1, 0] * 16


def test_long_answers_get_a_score_and_no_exact_match(labellers, suite):
    rows = [{"prompt": "Tell me.", "completion": " Well, so." * 9}] * 3
    result = run(labellers / "good", write_rows(suite / "d.jsonl", rows), answer_max_tokens=9)
    adapter = result.generation_info.quality["adapter"]
    assert (adapter.exact_match, result.generation_info.matches.rule) == (None, "chrf")
    assert adapter.answer_loss > 0 <= adapter.score < 0.2
    assert "3 of adapter" in " ".join(result.run_info.warnings)


def test_forgetting_on_the_users_text(labellers, tiny_model, suite):
    text = "The tide comes in twice a day.\nThen it goes out."
    (suite / "own.txt").write_bytes(text.replace("\n", "\r\n\r\n").encode("utf-16"))
    found = run(labellers / "good", labellers / "eval.jsonl", general_text="own.txt")
    model, tokenizer = loaded(tiny_model, labellers / "good")
    ids = torch.tensor([tokenizer(text).input_ids])
    with model.disable_adapter():
        base = model(input_ids=ids, labels=ids).loss.item()
    rise = model(input_ids=ids, labels=ids).loss.item() - base
    assert found.generation_info.quality["adapter"].forgetting == pytest.approx(rise, abs=1e-4)
    (suite / "own.txt").write_text("\n")
    with pytest.raises(adapterbench.InputError, match=r"general_text: .* holds no text"):
        run(labellers / "good", labellers / "eval.jsonl", general_text="own.txt")


def test_a_model_in_memory(labellers, tiny_model):
    data = {"name": labellers / "eval.jsonl", "num_samples": 1}
    model, tokenizer = loaded(tiny_model, labellers / "good")
    result = adapterbench.measure(model, tokenizer, dataset=data, num_inference_runs=1)
    assert result.generation_info.quality["adapter"].exact_match == 1


def test_a_classifiers_labels(models, suite):
    base = hf.AutoModelForSequenceClassification.from_pretrained(models / "classifier")
    model = nudged(peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS")))
    model.save_pretrained("a")
    tokenizer, texts = (
        hf.AutoTokenizer.from_pretrained(models / "classifier"),
        ["Hi", "So long", "?"],
    )
    given = [int(model(**tokenizer(t, return_tensors="pt")).logits.argmax()) for t in texts]
    labels = [given[0], f"LABEL_{given[1]}", (given[2] + 1) % 3]
    rows = [{"text": text, "label": label} for text, label in zip(texts, labels, strict=True)]
    result = run("a", write_rows(suite / "d.jsonl", rows), arms=["adapter", "merged-8bit"])
    correct = result.generation_info.matches.correct
    assert correct["adapter"] == correct["merged-8bit"] == [1, 1, 0]
    unknown = run("a", write_rows(suite / "d.jsonl", [{"text": "Hi", "label": "spam"}]))
    assert "its label is none of the model's" in " ".join(unknown.run_info.warnings)


@pytest.mark.replayed
def test_diff_fails_a_worse_retrain_alone(labellers, cli):
    for name, folder in {"good": "good", "again": "good", "worse": "worse"}.items():
        result = without_ram(run(labellers / folder, labellers / "eval.jsonl"))
        result.run_info.duration = len(name)
        result.save(f"{name}.json")

    def diff(old, new, *flags):
        return cli("diff", f"{old}.json", f"{new}.json", "--threshold=1e9", *flags)

    worse = diff("good", "worse")
    assert (worse.code, "exact match fell by 33.3 points" in worse.said) == (1, True)
    assert "its answer loss rose" in worse.said
    assert [diff("good", "again").code, diff("worse", "good").code] == [0, 0]
    assert [diff("worse", "worse", f"--min-exact-match={x}").code for x in (0.6, 0.7, 70)] == [
        0,
        1,
        2,
    ]
    result.generation_info.quality["adapter"].forgetting = 0.2
    result.save("forgot.json")
    assert [diff("worse", "forgot", f"--max-forgetting={x}").code for x in (0.3, 0.1)] == [0, 1]
    run(labellers / "good", labellers / "eval.jsonl", quality=False).save("blind.json")
    blind = diff("good", "blind", "--min-exact-match=0.5")
    assert (blind.code, "it has no exact match to hold to the limit" in blind.said) == (1, True)


@pytest.mark.replayed
def test_compare_chooses_and_gates_by_exact_match(labellers, scoring, cli):
    def compare(first, second, *flags):
        folders = [labellers / first, labellers / second]
        return cli("compare", *folders, *scoring, "--set=max_new_tokens=8", "--json", *flags)

    worse = compare("good", "worse", "--threshold=1e9")
    second = worse.json()["candidates"][1]
    assert (worse.code, worse.json()["choice"], second["regression"]) == (1, "good", True)
    assert second["exact_match_change"] == pytest.approx(-1 / 3, abs=1e-6)
    assert second["forgetting"] is not None
    assert "highest exact match" in worse.json()["advice"]
    assert [compare(old, "good", "--threshold=1e9").code for old in ("good", "worse")] == [0, 0]
    assert compare("worse", "good", "--min-exact-match=0.9").code == 1
    assert compare("good", "good", "--min-exact-match=0.9", "--set=quality=false").code == 1


@pytest.mark.llama_cpp
def test_in_llama_cpp(labellers):
    result = run(labellers / "worse", labellers / "eval.jsonl", engine="llama.cpp", gguf_type="f16")
    assert result.generation_info.matches.correct == {"base": [0] * 48, "adapter": [1, 1, 0] * 16}


def test_in_8_bits_each_answer_is_generated_alone(labellers, suite, monkeypatch):
    sizes, generate = [], answering._Generator._generate

    def counted(self, batch):
        sizes.append(len(batch))
        generate(self, batch)

    monkeypatch.setattr(answering._Generator, "_generate", counted)
    data = write_rows(suite / "d.jsonl", LABEL_ROWS[:6])
    run(labellers / "worse", data, use_8bit=True, arms=["adapter"], answer_max_tokens=4)
    assert sizes == [1] * 12
