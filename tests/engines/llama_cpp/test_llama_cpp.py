"""These run a real llama-server."""

import json
import shutil
import signal
from contextlib import suppress
from types import SimpleNamespace

import peft
import psutil
import pytest
import torch
import transformers as hf
from checkpoints import save_adapter
from support import ignore, run_here, wait_for

from adapterbench import InputError
from adapterbench.engines.llama_cpp.conversion import Conversion
from adapterbench.engines.llama_cpp.deployment import in_llama_cpp
from adapterbench.engines.llama_cpp.server import LlamaServer, llama_server
from adapterbench.engines.servers import traffic
from adapterbench.engines.servers.interface import Completion, Reply
from adapterbench.errors import ServerError
from adapterbench.experiment.loading import load_one
from adapterbench.runner.supervisor import supervise
from adapterbench.worker.timing.evidence import Evidence
from adapterbench.worker.timing.plan import Plan
from benchmarks.small_model import DORA, LORA, PREFIX

pytestmark = pytest.mark.llama_cpp
SHAPE = {
    "vocab_size": 257,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.15,
}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA_3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 16}
PATTERNS = {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"layers.0.self_attn.v_proj": 40}}
IDS = list(range(40, 70))


@pytest.fixture
def served(experiment):
    usual = {"engine": "llama.cpp", "lora_off": False}
    return lambda *adapter, **settings: experiment(*adapter, **usual | settings)


@pytest.fixture
def trained(served, tiny_model):
    def write(name="lora/tiny", model=tiny_model, options=None, **settings):
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", **{"target_modules": "all-linear"} | (options or {})
        )
        return save_adapter(served(name=name, model=model, **settings), model, config)

    return write


def files_of(folder):
    conversion = Conversion(load_one(folder), ignore)
    return conversion.adapter_files()["adapter"], conversion.base_file()


def test_an_idle_server_is_told_not_to_spin(trained, monkeypatch):
    monkeypatch.delenv("KMP_BLOCKTIME", raising=False)
    with llama_server(shutil.which("llama-server"), files_of(trained())[1], [], {}, 60) as server:
        assert psutil.Process(server.pid).environ()["KMP_BLOCKTIME"] == "1"


@pytest.mark.parametrize(
    ("family", "shape", "options", "kind", "tolerance"),
    [
        ("llama", {"tie_word_embeddings": True}, {"use_rslora": True}, "f16", 0.03),
        ("llama", {"rope_parameters": LLAMA_3}, PATTERNS, "f16", 0.03),
        (
            "mistral",
            {"sliding_window": 4096},
            {"target_modules": ["o_proj", "lm_head"]},
            "f16",
            0.03,
        ),
        ("qwen2", {}, {"lora_alpha": 24}, "q8_0", 0.15),
        ("qwen3", {"head_dim": 16}, PATTERNS | {"use_rslora": True}, "f16", 0.03),
    ],
)
def test_log_probabilities_agree_with_peft(
    trained, suite, tiny_model, family, shape, options, kind, tolerance
):
    torch.manual_seed(0)
    base = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(family, **SHAPE | shape))
    base.save_pretrained(shutil.copytree(tiny_model, suite / "base"))
    folder = trained(model=suite / "base", options=options, gguf_type=kind)
    expected = {"base": base.eval()(torch.tensor([IDS])).logits[0, -1].log_softmax(-1)}
    adapted = peft.PeftModel.from_pretrained(base, folder)
    expected["adapter"] = adapted(torch.tensor([IDS])).logits[0, -1].log_softmax(-1)
    with in_llama_cpp(load_one(folder), ignore) as deployment:
        for arm, adapter in deployment.arms.items():
            found = deployment.server.log_probabilities(adapter, IDS)
            for name, theirs in expected.items():
                apart = max(abs(value - float(theirs[token])) for token, value in found.items())
                assert apart < tolerance if name == arm else apart > 2 * tolerance


def test_a_run_its_report_and_its_cache(trained, experiment, cli, suite, tmp_path):
    folder = trained(
        arms=["adapter", "merged", "control"], concurrency=2, mixed_adapters=3, lora_off=True
    )
    [result] = cli(folder, "--json").json()["results"]
    info, meta = result["generation_info"], result["meta_info"]
    assert (result["run_info"]["error"], meta["engine"]["name"]) == (None, "llama.cpp")
    assert (meta["adapter_weights"], meta["parameters"]["trainable_params"]) == ("trained", 16384)
    assert "second server" in info["arms"]["merged"]["skipped"]
    assert info["arms"]["adapter"]["phases"]["decode"]["steps"] == 3
    assert info["arms"]["adapter"]["size_bytes"] > info["arms"]["control"]["size_bytes"]
    assert [info["quality"][arm]["unchanged"] for arm in ("adapter", "control")] == [False, True]
    assert [row["adapters"] for row in result["concurrency"]] == [0, 1, 0, 3, 0]
    assert result["concurrency"][-1]["arm"] == "lora-off"
    assert all(result["enabling_lora"][key]["overhead_ci_pct"] for key in ("enabling", "control"))
    made = {file: file.stat().st_mtime_ns for file in tmp_path.glob("kept/gguf/*.gguf")}
    assert made == {file: file.stat().st_mtime_ns for file in files_of(folder)}
    for file in made:
        whole = file.read_bytes()
        file.write_bytes(whole[:-9])
        assert (file in files_of(folder), file.read_bytes()) == (True, whole)
    assert files_of(trained(options={"lora_alpha": 99}))[0] not in made

    run_here(experiment(name="lora/other")).save("temporary_results/other.json")
    cli("report", "temporary_results", "-o", "r.md")
    assert (suite / "r.md").read_text().count("| Experiment |") == 2
    [change] = cli("diff", "temporary_results/other.json", result["path"], "--json").json()[
        "experiments"
    ]
    assert "engine" in [unlike["key"] for unlike in change["unlike"]]


def test_a_server_that_dies_at_a_rate_leaves_the_lower_ones(trained, monkeypatch):
    monkeypatch.setattr(traffic, "_why_unpunctual", lambda *_: None)
    monkeypatch.setattr(traffic.Traffic, "_queue_grew", lambda self: False)
    block = traffic.Traffic.block

    def deadly(self, number):
        if self._schedule.rate == 90:
            with suppress(psutil.NoSuchProcess):
                psutil.Process(self._route.server.pid).kill()
        return block(self, number)

    monkeypatch.setattr(traffic.Traffic, "block", deadly)
    folder = trained(request_rate=[80, 90, 100], traffic_s=0.1, mixed_adapters=20)
    rows = [(r.request_rate, r.adapters, r.ended) for r in run_here(folder).concurrency]
    assert rows[:3] == [(80, 0, None), (80, 1, None), (80, 20, None)]
    assert sorted(rows[3:]) == [(90, n, "llama-server was killed by signal 9.") for n in (0, 1, 20)]


def test_a_round_may_make_up_for_the_control_alone(trained, monkeypatch):
    lacking = iter([{}, {"short": ["lora-off-again"]}])
    monkeypatch.setattr(Plan, "_lacking", lambda *_: next(lacking, {}))
    assert run_here(trained(lora_off=True)).enabling_lora.control.overhead_ci_pct
    assert next(lacking, None) is None


def test_no_room_for_a_server_with_lora_off_costs_no_other_figure(trained, monkeypatch):
    monkeypatch.setattr(
        "adapterbench.engines.llama_cpp.placement.ServerDevice.free_bytes", lambda *_: 0
    )
    result = run_here(trained(lora_off=True))
    assert (result.enabling_lora, "adapter" in result.headline) == (None, True)
    assert "no memory for another server" in "".join(result.run_info.warnings)


def test_output_that_is_no_text_is_timed_all_the_same(trained):
    folder = trained(options={"lora_alpha": 500}, max_new_tokens=24, num_inference_runs=2)
    assert run_here(folder).generation_info.arms["adapter"].phases["decode"].steps == 23


def test_short_turns_make_the_tokens_of_a_whole_request(trained, suite, tiny_model):
    # The server holds back a part of a letter, so this model gets only whole ones.
    model = hf.AutoModelForCausalLM.from_pretrained(tiny_model)
    model.lm_head.weight.data[95:] = 0
    model.save_pretrained(shutil.copytree(tiny_model, suite / "letters"))
    folder = trained(model=suite / "letters", options={"lora_alpha": 500})
    with in_llama_cpp(load_one(folder), ignore) as deployment:
        server, completion, made = deployment.server, Completion(IDS, 6), {}
        for stride in (1, 2, 99):
            runs = [server.start(a, completion, n) for n, a in enumerate(deployment.arms.values())]
            while not runs[0].done:
                for run in runs:
                    run.advance(stride)
            assert [len(steps) for steps in runs[1].steps.values()] == [1, 5]
            made[stride] = [run.output.tokens for run in runs]
    assert made[1] == made[2] == made[99]
    assert made[1][0] != made[1][1]


def test_a_cached_prompt_and_an_adapter_that_is_off_fail_the_run(trained, monkeypatch):
    folder, body = trained(), LlamaServer._body
    with monkeypatch.context() as patched:
        patched.setattr(LlamaServer, "_body", lambda self, _, *rest: body(self, None, *rest))
        with pytest.raises(ServerError, match="log-probabilities of adapter are the base's"):
            run_here(folder)
    with in_llama_cpp(load_one(folder), ignore) as deployment:
        server, ask = deployment.server, deployment.server.client.ask
        server.client.ask = lambda path, body: ask(path, body | {"cache_prompt": True})
        server.generate(None, Completion(IDS, 2), 0)
        with pytest.raises(ServerError, match="took 29 tokens of a prompt from a cache"):
            server.generate(None, Completion(IDS, 2), 0)


def test_compare_skips_what_it_cannot_run(trained, served, cli):
    folders = [served(name="lora/fresh"), trained("lora/trained"), served(DORA, name="dora/tiny")]
    found = cli(
        "compare", *folders, "--llama-server", shutil.which("llama-server"), "--json"
    ).json()
    fresh, other, dora = found["candidates"]
    assert (fresh["change_pct"], other["change_ci_pct"] is None) == (0, False)
    assert "llama.cpp cannot run DoRA unmerged" in dora["error"]


def test_own_files_need_no_model_of_transformers(trained, suite, cli):
    folder = suite / "experiments/own/files"
    folder.mkdir(parents=True)
    for file, name in zip(files_of(trained()), ("a,b.gguf", "base.gguf"), strict=True):
        shutil.copy(file, folder / name)
    settings = {"engine": "llama.cpp", "gguf_model": "base.gguf", "gguf_adapter": "a,b.gguf"}
    settings |= {"model_id": "no/such", "prompt_tokens": 9, "num_inference_runs": 1}
    (folder / "benchmark_params.json").write_text(json.dumps(settings))
    result = run_here(folder)
    assert (result.meta_info.model_id, result.generation_info.quality["adapter"].unchanged) == (
        "base.gguf",
        False,
    )
    assert cli("check", folder, "--json").json()["errors"] == []
    for name in ("base.gguf", "a,b.gguf"):
        whole = (folder / name).read_bytes()
        for damaged in (b"GGUF and no more", whole[:40], whole[:-100]):
            (folder / name).write_bytes(damaged)
            with pytest.raises(InputError, match=f"files/{name}: is cut short or damaged"):
                run_here(folder)
        (folder / name).write_bytes(whole)
    (folder / "a,b.gguf").write_text("a pointer")
    with pytest.raises(InputError, match=r"is no \.gguf file that can be read"):
        load_one(folder)


def test_as_an_endpoint(trained, experiment, cli, monkeypatch):
    lora, base = files_of(trained())
    options = {"alias": "tiny", "threads": 1}
    with llama_server(shutil.which("llama-server"), base, [lora], options, 60) as server:
        monkeypatch.setenv("OPENAI_API_KEY", server.client.key)
        names = ["--base-name", "tiny", "--adapter-name", "0", "--api-key-env", "OPENAI_API_KEY"]
        ran = cli(
            experiment(name="lora/a"),
            "--endpoint",
            f"http://{server.client.address}",
            *names,
            "--json",
        )
    [result] = ran.json()["results"]
    assert (result["run_info"]["error"], result["meta_info"]["engine"]["name"]) == (
        None,
        "llama.cpp",
    )
    assert result["generation_info"]["quality"]["adapter"]["unchanged"] is False


@pytest.mark.parametrize(
    ("adapter", "settings", "problem"),
    [
        (DORA, {}, "use_dora: llama.cpp cannot run DoRA unmerged"),
        (PREFIX, {}, "cannot run PREFIX_TUNING unmerged"),
        (LORA | {"modules_to_save": ["norm"]}, {}, "a LoRA with modules_to_save"),
        (LORA | {"init_lora_weights": "pissa"}, {}, "a LoRA that changes its base"),
        (LORA | {"target_modules": ["embed_tokens"]}, {}, "a LoRA on model.embed_tokens"),
        (LORA, {"batch_size": 2}, "batch_size: .* Use concurrency"),
        (LORA, {"category_generation_params": {"short": {"top_k": 2}}}, "decodes greedily"),
        (LORA, {"device": "cuda:1"}, "this llama-server has no cuda:1"),
    ],
)
def test_what_it_cannot_run_is_said(served, adapter, settings, problem):
    with pytest.raises(InputError, match=problem):
        run_here(served(adapter, **settings))


def test_other_bad_input(served, experiment, cli, monkeypatch, suite):
    hf.GPT2Config(n_layer=1, n_embd=12).save_pretrained(suite / "gpt2")
    folder = served(
        LORA | {"target_modules": ["c_attn"]}, model=suite / "gpt2", random_weights=True
    )
    assert "name the files in gguf_model and gguf_adapter" in cli(folder).err
    assert 'explain needs "transformers"' in cli("explain", served()).err
    assert "concurrency: needs a server" in cli(experiment(concurrency=2)).err
    assert "dtype: has no effect" in load_one(served(dtype="float16")).warnings[0]
    monkeypatch.setenv("PATH", str(suite))
    with pytest.raises(
        InputError, match=r"No llama-server on PATH. Install it with `conda install"
    ):
        run_here(served())


@pytest.mark.parametrize(
    ("victim", "number", "status", "cause"),
    [
        ("parent", signal.SIGINT, "cancelled", "SIGINT"),
        ("parent", signal.SIGKILL, None, None),
        ("server", signal.SIGKILL, "failed", "llama-server was killed by signal 9"),
    ],
)
def test_no_server_is_left(served, spawn, monkeypatch, victim, number, status, cause):
    folder = served(num_inference_runs=10**6, time_budget_s=None)
    monkeypatch.setenv("GGUF", str(files_of(folder)[1]))
    # What ends with the parent is the same for any job, and this one imports no torch.
    run = spawn(folder, "--json", job="serve_for_ever" if victim == "parent" else None)

    def find():
        assert run.poll() is None, run.communicate()
        return next((p for p in run.children(recursive=True) if "llama-server" in p.name()), None)

    server = wait_for(find)
    (run if victim == "parent" else server).send_signal(number)
    out = run.communicate()[0]
    wait_for(lambda: not server.is_running() or server.status() == psutil.STATUS_ZOMBIE, 10)
    if status:
        ended = json.loads(out)["results"][0]["run_info"]
        assert (ended["status"], cause in ended["error"]) == (status, True)


def test_no_server_is_left_after_a_timeout(trained, stopped_clock, monkeypatch):
    monkeypatch.setenv("GGUF", str(files_of(trained())[1]))
    pids = []

    def once_it_serves(note):
        pids.append(int(note.text))
        stopped_clock()

    failure = supervise("jobs:serve_for_ever", None, once_it_serves, False, 1)
    assert "timeout_s=1," in failure.cause
    [pid] = pids
    with suppress(psutil.NoSuchProcess):
        wait_for(lambda: psutil.Process(pid).status() == psutil.STATUS_ZOMBIE, 10)


def test_a_request_may_end_inside_a_letter(trained, tiny_model):
    first_half, _ = hf.AutoTokenizer.from_pretrained(tiny_model)("é").input_ids
    with in_llama_cpp(load_one(trained()), ignore) as deployment:
        server, stream = deployment.server, deployment.server.client.stream
        forced = {"logit_bias": [[first_half, 1000]]}
        server.client.stream = lambda path, body: stream(path, body | forced)
        assert len(server.complete(None, Completion(IDS, 1)).times) == 1


@pytest.mark.parametrize(
    ("waited", "prefill", "waits"),
    [
        ([0, 0, 0], 2.0, {}),
        ([5, 0, 1], 1.0, {}),
        ([5, 0.5, 1], 2.0, {0: pytest.approx(1, abs=0.1)}),
    ],
)
def test_a_prefill_is_the_median_of_its_undisturbed_turns(monkeypatch, waited, prefill, waits):
    prefills = iter([9.0, 1.0, 2.0])

    def generate(adapter, completion, slot, resume=False):
        return Reply([next(prefills) if completion.prompt == IDS else 0.0], 1, "", [7])

    evidence = SimpleNamespace(mark=lambda: None, waited=iter(waited).__next__)
    monkeypatch.setattr(Evidence, "of", lambda pid: evidence)
    run = LlamaServer.start(SimpleNamespace(generate=generate, pid=1), None, Completion(IDS, 1), 0)
    for _ in range(3):
        assert not run.done
        run.advance(1)
    assert (run.done, run.steps, run.waits) == (True, {"prefill": [[prefill]]}, {"prefill": waits})
