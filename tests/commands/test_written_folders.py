"""What `ship --write` leaves in a folder, used as its user would use it."""

import json
import os
import shlex
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import chat_models as chats
import peft
import pytest
import tokenizers
import torch
import transformers as hf
from chat_models import ROWS, answer_of, as_its_readme_says, last_code_block, verify_at
from checkpoints import nudged, write_rows
from support import ROOT, wait_for

from adapterbench.commands.ship import writing
from adapterbench.engines.llama_cpp.gguf_vocabulary import _PATTERNS
from adapterbench.engines.llama_cpp.server import LLAMA_SERVER
from adapterbench.engines.servers.process import started

BRIEF = ["num_inference_runs=1", "max_new_tokens=2", "dataset.num_samples=1", "device=cpu"]
QUESTION, ANSWER = ROWS[0]


@pytest.fixture
def ship(cli, suite):
    def run(*flags, adapter="adapter", rows=ROWS, data=None):
        settings = [f"dataset={data or chats.write_chats(suite / 'eval.jsonl', rows)}", *BRIEF]
        ran = cli("ship", adapter, *(f"--set={each}" for each in settings), "--json", *flags)
        found = ran.json()
        forms = {form["name"]: form for form in found.get("forms", ())}
        return found | {"code": ran.code, "forms": forms, "err": ran.err}

    return run


@pytest.fixture
def usual(chatting):
    return chatting / "adapter"


def moved(folder):
    Path("elsewhere").mkdir()
    return Path(folder).rename("elsewhere/model")


def served_answers(folder, questions):
    """Starts the README's command in the moved folder, and asks its chat route."""
    folder = moved(folder)
    with started(LLAMA_SERVER, shlex.split(last_code_block(folder)), folder, 60) as server:
        bodies = (
            {"messages": chats.chat(q), "temperature": 0, "max_tokens": 16} for q in questions
        )
        replies = [server.client.ask("/v1/chat/completions", body) for body in bodies]
    return [reply["choices"][0]["message"]["content"].strip() for reply in replies]


@pytest.mark.parametrize("form", ["merged", "adapter"])
def test_a_plain_base_that_was_taught_to_chat_stops_at_the_end_of_its_turn(ship, suite, form):
    plain = chats.tokenizer(template=None, eos="<|endoftext|>")
    chats.save_base(suite / "base", plain, dtype=torch.bfloat16, eos_token_id=chats.END_OF_TEXT)
    chats.teach(chats.loaded(suite / "base"), chats.tokenizer(), suite / "adapter")
    assert ship("--write=out", f"--form={form}")["write_error"] is None
    names = as_its_readme_says(folder := moved("out"))
    assert answer_of(names, QUESTION) == f"{ANSWER}<|im_end|>"
    readme = (folder / "README.md").read_text()
    assert "Prompt format: a chat" in readme
    assert len({file.stat().st_mode for file in folder.iterdir() if file.is_file()}) == 1
    if form == "merged":
        assert names["model"].dtype == torch.bfloat16
        assert "Precision of these files: bfloat16" in readme
        assert "vllm serve . --served-model-name adapter --host 127.0.0.1" in readme


def test_a_merge_that_the_bases_dtype_would_spoil_stays_in_float32(ship, suite):
    chats.save_base(suite / "base", words := chats.tokenizer(), dtype=torch.bfloat16)
    chats.teach(chats.loaded(suite / "base"), words, suite / "adapter")
    chats.edit_json(suite / "adapter/adapter_config.json", lora_alpha=0.005)
    texts = write_rows(suite / "texts.jsonl", [{"text": question} for question, _ in ROWS])
    assert ship("--write=out", "--form=merged", data=texts)["write_error"] is None
    assert json.loads(Path("out/config.json").read_text())["dtype"] == "float32"


def test_a_lora_on_a_tied_head_finds_a_base_that_was_named_by_a_relative_path(ship, suite):
    chats.save_base(suite / "base", words := chats.tokenizer(), tie_word_embeddings=True)
    chats.teach(chats.loaded("base"), words, "adapter", targets=[*chats.LINEAR, "lm_head"])
    assert ship("--write=out", "--form=adapter")["write_error"] is None
    assert answer_of(as_its_readme_says(moved("out")), QUESTION) == f"{ANSWER}<|im_end|>"


@pytest.mark.parametrize("dtype", ["auto", "bfloat16"])
def test_an_adapter_of_a_published_4_bit_base_is_written_in_16_bits(ship, suite, dtype):
    chats.save_base(suite / "whole", words := chats.tokenizer(), dtype=torch.bfloat16)
    four = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
    packed = chats.loaded("whole", dtype=torch.bfloat16, quantization_config=four, device_map="cpu")
    packed.save_pretrained("base")
    words.save_pretrained("base")
    unpacked = chats.loaded("whole")
    unpacked.load_state_dict(chats.loaded("base", device_map="cpu").dequantize().state_dict())
    chats.teach(unpacked, words, "adapter")
    chats.edit_json(suite / "adapter/adapter_config.json", base_model_name_or_path="base")
    found = ship("--write=out", "--form=merged-dequantized", f"--set=dtype={dtype}")
    assert found["write_error"] is None
    assert "quantization_config" not in json.loads(Path("out/config.json").read_text())
    assert answer_of(as_its_readme_says(Path("out")), QUESTION) == f"{ANSWER}<|im_end|>"


def save_encoder(family, auto_class, **fields):
    shape = {key: value for key, value in chats.SHAPE.items() if key != "num_key_value_heads"}
    config = hf.AutoConfig.for_model(family, **shape, pad_token_id=chats.PAD, **fields)
    auto_class.from_config(config).save_pretrained("base")
    chats.tokenizer(template=None).save_pretrained("base")


def save_classifier(targets, **fields):
    base = hf.AutoModelForSequenceClassification.from_pretrained("base", **fields)
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=targets)
    nudged(peft.get_peft_model(base, config)).save_pretrained("adapter")
    return base.config


@pytest.mark.parametrize("form", ["merged", "adapter"])
def test_a_classifier_keeps_the_labels_that_lie_beside_its_adapter(ship, suite, form):
    save_encoder("bert", hf.AutoModelForSequenceClassification, id2label=dict(enumerate("xyz")))
    save_classifier(["query"], id2label=dict(enumerate(chats.SHELVES))).save_pretrained("adapter")
    data = write_rows(suite / "d.jsonl", [{"text": q, "label": answer} for q, answer in ROWS])
    found = ship("--write=out", f"--form={form}", data=data)
    assert (found["write_error"], found["forms"][form]["exact_match"] is None) == (None, False)
    assert list(as_its_readme_says(Path("out"))["model"].config.id2label.values()) == chats.SHELVES


def test_a_pooler_that_was_never_saved_is_named_and_nothing_is_written(ship, suite):
    save_encoder("deberta-v2", hf.AutoModel, pooler_hidden_size=64)
    save_classifier(["query_proj"], num_labels=3)
    data = write_rows(suite / "d.jsonl", [{"text": q, "label": 0} for q, _ in ROWS])
    found = ship("--write=out", data=data)
    assert (found["code"], found["choice"], Path("out").exists()) == (2, None, False)
    assert "pooler has random weights" in found["error"]


def test_an_embedder_keeps_its_pooling_from_the_adapter_first_and_then_the_base(ship, suite):
    save_encoder("bert", hf.AutoModel)
    config = peft.LoraConfig(task_type="FEATURE_EXTRACTION", target_modules=["query"])
    nudged(peft.get_peft_model(hf.AutoModel.from_pretrained("base"), config)).save_pretrained(
        "adapter"
    )
    steps = [{"path": ""}, {"path": "1_Pooling"}, {"path": "../private"}]
    files = {
        "base/modules.json": json.dumps(steps),
        "base/1_Pooling/config.json": "the base's",
        "base/sentence_bert_config.json": "{}",
        "adapter/1_Pooling/config.json": "the adapter's",
        "private/notes.txt": "Mine",
    }
    for name, text in files.items():
        (suite / name).parent.mkdir(exist_ok=True)
        (suite / name).write_text(text)
    data = write_rows(suite / "d.jsonl", [{"text": question} for question, _ in ROWS])
    assert ship("--write=deep/out", "--form=merged", data=data)["write_error"] is None
    assert Path("deep/out/1_Pooling/config.json").read_text() == "the adapter's"
    assert {"modules.json", "sentence_bert_config.json"} <= set(os.listdir("deep/out"))
    assert not list(Path("deep").rglob("notes.txt"))


def test_an_empty_folder_is_filled_and_never_replaced(ship, usual, suite, monkeypatch):
    (target := suite / "private").mkdir(mode=0o700)
    before = target.stat().st_ino
    monkeypatch.chdir(target)
    assert ship("--write=.", "--form=merged", adapter=usual)["write_error"] is None
    assert (target.stat().st_ino, stat.S_IMODE(target.stat().st_mode)) == (before, 0o700)
    assert "README.md" in os.listdir()
    assert not [name for name in os.listdir() if "results" in name or name.startswith(".")]


def test_a_checkpoint_that_changes_while_it_is_measured_is_not_written(ship, usual, monkeypatch):
    adapter = Path(shutil.copytree(usual, "adapter"))
    save = writing._Writer.save

    def after_more_training(*arguments):
        model = peft.PeftModel.from_pretrained(
            chats.loaded(usual.parent / "base"), adapter, is_trainable=True
        )
        nudged(model).save_pretrained(adapter)
        return save(*arguments)

    monkeypatch.setattr(writing._Writer, "save", after_more_training)
    found = ship("--write=out", "--form=merged")
    assert (found["code"], Path("out").exists()) == (1, False)
    assert "changed while it was measured" in found["write_error"]


def test_a_readme_whose_code_does_not_stop_the_model_fails_the_check(ship, usual, monkeypatch):
    sound = writing.readme_of
    fault = "model.generation_config.eos_token_id = 0\n\ndef encode"
    monkeypatch.setattr(
        writing, "readme_of", lambda *given: sound(*given).replace("def encode", fault)
    )
    found = ship("--write=out", "--form=merged", adapter=usual)
    assert "writes on past" in found["write_error"]


def test_the_next_run_removes_what_a_killed_one_left(ship, usual, suite, tmp_path):
    holder = (
        "import sys, tempfile; from pathlib import Path; from adapterbench.files import *\n"
        f"with scratch_folder(Path('out'), '{writing.DRAFT_PREFIX}'), "
        "scratch_folder(Path(tempfile.gettempdir()), 'adapterbench-ship-'):\n"
        "    print(flush=True); sys.stdin.read()"
    )
    Path("out").mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, "-c", holder], env=environment, **pipes) as other:
        other.stdout.readline()
        assert "is not empty" in ship("--write=out", adapter=usual)["error"]
        other.kill()
    assert ship("--write=out", "--form=adapter", adapter=usual)["write_error"] is None
    assert not [*Path("out").glob(".*"), *(tmp_path / "scratch").glob("adapterbench-ship-*")]


@pytest.mark.slow
def test_a_killed_ship_leaves_its_running_file(spawn, usual, suite):
    run = spawn("ship", usual)
    [running] = wait_for(lambda: list(suite.glob("temporary_results/*.ship.running.json")))
    run.kill()
    assert json.loads(running.read_text())["run_info"]["status"] == "running"


@pytest.mark.llama_cpp
def test_a_gguf_serves_the_ordinary_tokens_that_an_adapter_added(ship, suite):
    chats.save_base(suite / "base", words := chats.tokenizer(), "qwen3", head_dim=32)
    words.add_tokens(tags := ["<place>", "</place>"])
    rows = [(question, f"<place>{answer}</place>") for question, answer in ROWS]
    added = words.convert_tokens_to_ids(tags)
    chats.teach(chats.loaded(suite / "base"), words, "adapter", rows, trainable_token_indices=added)
    found = ship("--write=out", "--form=gguf-q8_0", rows=rows)
    assert (found["write_error"], found["forms"]["gguf-q8_0"]["exact_match"]) == (None, 1)
    assert served_answers("out", [QUESTION]) == [rows[0][1]]


def sentencepiece():
    """A tokenizer like Llama 2's, whose merges of spaces do not stand in the order of its ids."""
    letters = [chr(code) for code in range(33, 127)]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "r"), ("▁", "▁"), ("▁▁", "▁▁")]
    pieces = [*chats.SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*map("".join, reversed(merges)), "▁", *letters]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = tokenizers.decoders
    core.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse()])
    core.add_special_tokens(chats.SPECIAL)
    made = hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>")
    made.chat_template = chats.TEMPLATE
    return made


@pytest.mark.llama_cpp
@pytest.mark.parametrize(
    ("make_words", "family", "shape"),
    [
        (lambda: chats.tokenizer(pattern=_PATTERNS["tekken"]), "mistral", {"sliding_window": None}),
        (sentencepiece, "llama", {"vocab_size": 384}),
        (
            lambda: chats.tokenizer(pattern=_PATTERNS["qwen2"]),
            "qwen2",
            {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}},
        ),
    ],
    ids=["Mistral-Nemo", "SentencePiece", "linear rope"],
)
def test_a_gguf_reads_and_answers_as_the_trained_model(ship, suite, make_words, family, shape):
    chats.save_base(suite / "base", words := make_words(), family, **shape)
    chats.teach(chats.loaded(suite / "base"), words, "adapter")
    found = ship("--write=out", "--form=gguf-q8_0")
    assert (found["write_error"], found["forms"]["gguf-q8_0"]["shift"] < 0.01) == (None, True)
    assert served_answers("out", [question for question, _ in ROWS]) == [a for _, a in ROWS]


@pytest.mark.llama_cpp
def test_a_tokenizer_that_llama_cpp_lacks_is_refused_before_it_is_measured(ship, suite):
    chats.save_base(suite / "base", words := chats.tokenizer(pattern=r"\p{N}{1,2}|\D+"))
    chats.teach(chats.loaded(suite / "base"), words, "adapter")
    found = ship("--write=out", "--form=gguf-q8_0")
    assert (found["forms"]["gguf-q8_0"]["exact_match"], Path("out").exists()) == (None, False)
    assert "by a rule that is not known here" in found["write_error"]


@pytest.mark.llama_cpp
@pytest.mark.parametrize("flags", [[], ["--form=adapter", "--write=a folder"]])
def test_the_command_for_llama_cpp_starts_as_printed_and_passes_verify(ship, cli, usual, flags):
    found = ship("--set=engine=llama.cpp", *flags, adapter=usual)
    assert found["write_error"] is None
    every_form = ["gguf-q8_0", "gguf-q4_k_m", "adapter"]
    assert list(found["forms"]) == (["adapter"] if flags else every_form)
    assert all(form["engine"] == "llama.cpp" for form in found["forms"].values())
    assert "--host 127.0.0.1" in found["serve_command"]
    with started(LLAMA_SERVER, shlex.split(found["serve_command"]), Path("/"), 60) as server:
        name = "0" if flags else "model.gguf"
        ran = verify_at(cli, server.client, usual, name, "--set=dataset=eval.jsonl")
    assert (ran["verified"], ran["identical_answers"]) == (True, 1)


@pytest.mark.llama_cpp
def test_adapters_of_one_name_keep_their_own_files_in_the_cache(ship, usual):
    flags = ["--set=engine=llama.cpp", "--form=gguf-q8_0"]
    copies = [shutil.copytree(usual, f"{run}/checkpoint-5") for run in ("one", "other")]
    first, second, again = (ship(*flags, adapter=copy)["written"] for copy in (*copies, copies[0]))
    assert first == again != second
    assert all(Path(folder, "model.gguf").is_file() for folder in (first, second))
