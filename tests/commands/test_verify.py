"""`verify` against folders and a real llama-server. tests/engines/vllm has those against vLLM."""

import shutil
from dataclasses import replace
from pathlib import Path

import chat_models as chats
import peft
import pytest
import torch
from chat_models import verify_at
from fake_servers import fake_server
from support import ignore

from adapterbench import load
from adapterbench.engines.llama_cpp import gguf_files
from adapterbench.engines.llama_cpp.conversion import Conversion
from adapterbench.engines.llama_cpp.server import LLAMA_SERVER
from adapterbench.engines.servers.process import started
from adapterbench.engines.verifying.comparison import Pair, answer_problems
from adapterbench.engines.verifying.probes import Probes
from adapterbench.engines.verifying.responses import Probe, Response
from adapterbench.experiment.loading import load_one
from adapterbench.settings.layers import parse_assignments


@pytest.fixture
def adapter(chatting):
    return chatting / "adapter"


@pytest.fixture
def data(suite):
    return f"--set=dataset={chats.write_chats(suite / 'eval.jsonl')}"


def merged(adapter, scale=1.0, without=None, dtype=torch.float32):
    model = peft.PeftModel.from_pretrained(chats.loaded(adapter.parent / "base"), adapter)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data *= 0 if without and without in name else scale
    return model.merge_and_unload().to(dtype)


def save(model, words=None, **generation):
    model.generation_config.update(**generation)
    model.save_pretrained("merged")
    (words or chats.tokenizer()).save_pretrained("merged")


def with_an_added_word():
    words = chats.tokenizer()
    words.add_tokens(["re is"])
    return words


FAULTS = {
    "scale": lambda adapter: save(merged(adapter, scale=0.9)),
    "weights": lambda adapter: save(merged(adapter, without="layers.1.")),
    "not_applied": lambda adapter: save(merged(adapter, scale=0)),
    "template": lambda adapter: save(merged(adapter), chats.tokenizer(chats.OTHER_TEMPLATE)),
    "no template": lambda adapter: save(merged(adapter), chats.tokenizer(template=None)),
    "tokens": lambda adapter: save(merged(adapter), with_an_added_word()),
    "stop": lambda adapter: save(merged(adapter), eos_token_id=chats.END_OF_TEXT),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_merged_folder_is_verified_and_its_result_is_saved(cli, adapter, data, suite, dtype):
    save(merged(adapter, dtype=dtype))
    ran = cli("verify", adapter, "--against=merged", data)
    assert (ran.code, "Verified: merged is the trained model." in ran.said) == (0, True)
    [file] = suite.glob("temporary_results/*.verify.json")
    found = load(file).verification
    assert (found.verified, found.cause, found.identical_answers) == (True, None, 1)
    assert found.distance <= found.tolerance < found.effect / 2
    assert cli("report", file, "-o", "r.md").code == 0
    assert "is the trained model" in Path("r.md").read_text()


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_of_a_folder_gets_its_cause(cli, adapter, data, fault):
    FAULTS[fault](adapter)
    ran = cli("verify", adapter, "--against=merged", data, "--json")
    found = ran.json()
    assert (ran.code, found["verified"], found["cause"]) == (1, False, fault.removeprefix("no "))
    assert found["fix"]
    if fault == "scale":
        assert found["scale"] == pytest.approx(0.9, abs=0.02)
    assert "Where is" not in Path(found["path"]).read_text()


def test_outputs_that_are_not_numbers_are_never_verified(cli, adapter, data):
    save(merged(adapter, scale=float("nan")), eos_token_id=[chats.END_OF_TEXT, chats.END_OF_TURN])
    found = cli("verify", adapter, "--against=merged", data, "--json").json()
    assert (found["verified"], found["cause"]) == (False, "weights")


@pytest.mark.parametrize(
    ("text", "ended", "doubt"),
    [("", True, "returns another text"), ("top", False, "none of its answers ended")],
)
def test_right_tokens_are_not_enough(text, ended, doubt):
    words = chats.tokenizer()
    probe = Probe("Hi", ids=[5], limit=4)
    probes = Probes([probe], words, ends=frozenset([chats.END_OF_TURN]))
    tokens = words("top")["input_ids"] + [chats.END_OF_TURN] * ended
    expected = Response(probe, text="top", ended=ended, tokens=tokens)
    pair = Pair(expected, replace(expected, text=text))
    [problem] = answer_problems([pair], probes, tolerance=0.2)
    assert (problem.cause, doubt in problem.finding) == (None, True)


@pytest.mark.parametrize("fault", [None, "stop"])
def test_it_needs_no_data_set(cli, adapter, fault):
    FAULTS[fault](adapter) if fault else save(merged(adapter))
    found = cli("verify", adapter, "--against=merged", "--json").json()
    assert (found["verified"], found["cause"]) == (not fault, fault)


def test_an_adapter_that_is_weaker_than_the_rounding_cannot_be_told(cli, adapter, data, suite):
    weak = shutil.copytree(adapter, suite / "weak")
    chats.edit_json(weak / "adapter_config.json", lora_alpha=0.01)
    save(chats.loaded(adapter.parent / "base", dtype="bfloat16"))
    ran = cli("verify", weak, "--against=merged", data)
    assert (ran.code, "Could not tell" in ran.said, "could hide" in ran.said) == (1, True, True)


def test_a_server_without_log_probabilities_cannot_be_told(cli, labellers):
    with fake_server("vllm") as server:
        ran = cli(
            "verify", labellers / "good", "--endpoint", server.url, "--adapter-name=sql", "--json"
        )
    assert (ran.code, ran.json()["verified"], ran.json()["cause"]) == (1, None, None)
    assert not any(body.keys() & {"echo", "prompt_logprobs"} for body in server.requests)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ([], "Name one thing to verify"),
        (["--against=.", "--endpoint=http://127.0.0.1:9"], "Name one thing to verify"),
        (["--endpoint=http://127.0.0.1:9"], "needs --adapter-name"),
        (["--against=nowhere"], "neither a .gguf file nor a folder"),
        (["--against=.", "--base-name=a"], "need --endpoint"),
    ],
)
def test_bad_input(cli, adapter, flags, said):
    ran = cli("verify", adapter, *flags)
    assert (ran.code, said in ran.err) == (2, True)


def test_an_untrained_adapter_is_refused(cli, experiment, tiny_model):
    assert "has no trained weights" in cli("verify", experiment(), "--against", tiny_model).err


@pytest.mark.llama_cpp
@pytest.mark.parametrize("scale", [1, 0.5])
def test_a_gguf_file(cli, adapter, data, suite, scale):
    gguf_files.write_model(suite / "m.gguf", merged(adapter, scale), "q8_0", chats.tokenizer())
    found = cli("verify", adapter, "--against=m.gguf", data, "--json").json()
    assert (found["verified"], found["cause"]) == ((True, None) if scale == 1 else (False, "scale"))


@pytest.mark.llama_cpp
def test_a_gguf_that_hides_an_added_token(cli, suite):
    chats.save_base(suite / "base", words := chats.tokenizer())
    words.add_tokens(["<place>"])
    rows = [(question, f"<place>{answer}") for question, answer in chats.ROWS]
    model = chats.teach(chats.loaded(suite / "base"), words, "adapter", rows)
    words.add_special_tokens({"additional_special_tokens": ["<place>"]})
    gguf_files.write_model(suite / "m.gguf", model.merge_and_unload(), "f16", words)
    data = f"--set=dataset={chats.write_chats(suite / 'eval.jsonl', rows)}"
    found = cli("verify", "adapter", "--against=m.gguf", data, "--json").json()
    assert (found["cause"], "<place>" in found["finding"]) == ("tokens", True)


@pytest.mark.llama_cpp
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--lora", "lora.gguf"], None),
        (["--lora-scaled", "lora.gguf:0.9"], "scale"),
        (["--lora", "lora.gguf", "--chat-template", "llama3"], "template"),
    ],
)
def test_a_running_llama_server_is_asked_as_its_users_ask(cli, adapter, data, suite, flags, cause):
    conversion = Conversion(load_one(adapter, parse_assignments(["engine=llama.cpp"])), ignore)
    shutil.copy(conversion.adapter_files()["adapter"], "lora.gguf")
    command = ["llama-server", "--model", str(conversion.base_file()), "--threads", "1", *flags]
    with started(LLAMA_SERVER, command, suite, 60) as server:
        found = verify_at(cli, server.client, adapter, "lora", data)
    assert (found["verified"], found["cause"]) == (cause is None, cause), found


@pytest.mark.parametrize(
    ("likeliest", "chosen", "causes"),
    [
        ({chats.END_OF_TURN: -0.1, 7: -5.0}, 7, ["stop", None]),
        ({chats.END_OF_TURN: -0.7, 7: -0.69}, 7, []),
    ],
    ids=["the end token is banned", "a tie"],
)
def test_a_server_that_passes_over_the_end_token(likeliest, chosen, causes):
    probe = Probe("Hi", ids=[5], limit=4)
    probes = Probes([probe], chats.tokenizer(), ends=frozenset([chats.END_OF_TURN]))
    expected = Response(probe, ended=True, tokens=[chats.END_OF_TURN])
    tokens = [chosen, chats.END_OF_TURN]
    found = Response(probe, ended=True, tokens=tokens, predictions=[likeliest, {}])
    problems = answer_problems([Pair(expected, found)], probes, tolerance=0.2)
    assert [problem.cause for problem in problems] == causes
