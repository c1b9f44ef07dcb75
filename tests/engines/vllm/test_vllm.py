"""Runs, `verify` and `ship` against replies that were recorded from a real vLLM 0.32 on a CPU."""

import json
import shlex
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import chat_models as chats
import peft
import psutil
import pytest
from chat_models import at_endpoint, verify_at
from checkpoints import edit_config, rename_keys
from support import screen_of, wait_for

from adapterbench import load
from adapterbench.engines.servers.process import started
from adapterbench.engines.vllm import flags
from adapterbench.engines.vllm import server as vllm_server
from adapterbench.engines.vllm.server import VLLM
from adapterbench.experiment.loading import load_one
from benchmarks.small_model import DORA, LORA, PREFIX

DATA = "--set=dataset=eval.jsonl"
BRIEF = [
    DATA,
    "--set=dataset.num_samples=2",
    "--set=max_new_tokens=3",
    "--set=num_inference_runs=2",
]
BRIEF += ["--set=answer_max_tokens=12"]
IN_VLLM = ["--set=engine=vllm", *BRIEF, "--json"]


@contextmanager
def serving(base, *adapters, more=()):
    """Starts vLLM as a user would, with each adapter under its folder's name."""
    command = ["vllm", "serve", base, "--enforce-eager", "--enable-lora", "--max-loras=5", *more]
    command += ["--max-lora-rank=8", "--lora-modules", *(f"{name}={name}" for name in adapters)]
    with started(VLLM, command, Path.cwd(), 300) as server:
        yield server.client


def damaged_copies():
    edit_config(Path(shutil.copytree("adapter", "weaker")), lora_alpha=16 * 0.9)
    for name, prefix in (("partial", "model.layers.1."), ("idle", "model.layers.")):
        folder = Path(shutil.copytree("adapter", name))
        rename_keys(folder, lambda key, prefix=prefix: key.replace(prefix, f"wrapped.{prefix}"))
    return ["weaker", "partial", "idle"]


def test_verify_tells_the_adapter_from_damaged_copies(vllm, cli):
    vllm.replays("copies")
    with serving("base", "adapter", *damaged_copies()) as client:
        found = {
            name: verify_at(cli, client, "adapter", name, DATA)
            for name in ("adapter", "weaker", "partial", "idle", "base")
        }
        names = ["--base-name=base", "--adapter-name=partial"]
        ran = at_endpoint(cli, client, "adapter", *names, *BRIEF)
    assert {name: (each["code"], each["cause"]) for name, each in found.items()} == {
        "adapter": (0, None),
        "weaker": (1, "scale"),
        "partial": (1, "weights"),
        "idle": (1, "not_applied"),
        "base": (1, "not_applied"),
    }
    assert (found["adapter"]["identical_answers"], found["adapter"]["verified"]) == (1, True)
    assert found["adapter"]["noise_from"] == "the two bases"
    [result] = ran["results"]
    assert (ran["code"], result["headline"]) == (1, {})
    assert "does not run adapter as it was trained" in result["run_info"]["error"]


@pytest.mark.parametrize("cause", ["base", "template", "stop"])
def test_verify_names_what_is_wrong_with_the_served_base(vllm, cli, cause):
    vllm.replays(cause)
    shutil.copytree("base", "served")
    if cause == "base":
        chats.save_base("served", chats.tokenizer(template=None), seed=1)
    elif cause == "template":
        Path("served/chat_template.jinja").write_text(chats.OTHER_TEMPLATE)
    else:
        chats.edit_json(Path("served/tokenizer_config.json"), eos_token="<|endoftext|>")
        for name in ("config.json", "generation_config.json"):
            chats.edit_json(Path("served", name), eos_token_id=chats.END_OF_TEXT)
    with serving("served", "adapter") as client:
        found = verify_at(cli, client, "adapter", "adapter", DATA)
    assert (found["verified"], found["cause"]) == (False, cause)


def test_a_run_gets_the_tightest_flags_and_saves_them_without_a_key(vllm, cli):
    vllm.replays("run")
    own = "--max_num_seqs=8 --api-key sk-mine --hf-token hf_mine"
    more = ["--set=concurrency=2", "--set=mixed_adapters=2", f"--vllm-args={own}"]
    ran = cli("adapter", *IN_VLLM, *more)
    [result] = ran.json()["results"]
    info, engine = result["generation_info"], result["meta_info"]["engine"]
    assert (result["run_info"]["error"], engine["name"]) == (None, "vllm")
    assert info["arms"]["adapter"]["verification"]["verified"]
    assert (info["quality"]["adapter"]["exact_match"], "adapter" in result["headline"]) == (1, True)
    assert result["enabling_lora"]["control"]["overhead_ci_pct"]
    assert [row["arm"] for row in result["concurrency"]] == ["base", "adapter", "mixed", "lora-off"]
    saved = " ".join(engine["flags"])
    targets = " ".join(sorted(chats.LINEAR))
    assert f"--max-lora-rank 8 --max-loras 3 --lora-target-modules {targets}" in saved
    assert "--tokenizer ./adapter" in saved and "--max-num-seqs 8" in saved
    assert "_mine" not in Path(result["path"]).read_text() + ran.out + ran.err
    with_lora, without, _ = vllm.starts()
    assert "hf_mine" in with_lora["words"] and "sk-mine" not in with_lora["words"]
    assert not any("lora" in word for word in without["words"] if word.startswith("--"))
    assert with_lora["words"][-4:-2] == ["--host", "127.0.0.1"]
    assert with_lora["environment"]["VLLM_NO_USAGE_STATS"] == "1"


def test_compare_skips_what_vllm_cannot_run(vllm, cli):
    vllm.replays("compare")
    for name, config in {"fresh": LORA | {"r": 16}, "dora": DORA}.items():
        Path(name).mkdir()
        Path(name, "adapter_config.json").write_text(json.dumps(config))
    found = cli("compare", "adapter", "fresh", "dora", "--set=model_id=base", *IN_VLLM).json()
    trained, fresh, dora = found["candidates"]
    assert (trained["exact_match"], fresh["exact_match"], fresh["error"]) == (1, 0, None)
    assert "vLLM cannot run DoRA unmerged" in dora["error"]
    assert "--max-lora-rank 16 --max-loras 3" in " ".join(vllm.starts()[0]["words"])


@pytest.mark.parametrize("form", [None, "adapter"])
def test_ship_ends_with_a_command_whose_server_passes_verify(vllm, cli, form):
    vllm.replays("ship")
    named = [f"--form={form}", "--write=a folder"] if form else []
    found = cli("ship", "adapter", *IN_VLLM, *named).json()
    forms = {each["name"]: each["exact_match"] for each in found["forms"]}
    assert forms == ({"adapter": 1} if form else {"merged": 1, "adapter": 1})
    assert (found["write_error"], found["engine"]) == (None, "vllm")
    precision = found["forms"][0]["precision"]
    screen = " ".join(screen_of(load(found["path"])).split())
    assert "(vLLM, cpu" in screen and f"measured in vLLM, in {precision}." in screen
    if form:
        readme = Path("a folder/README.md").read_text()
        assert f"vLLM ({precision})" in readme and "adapterbench verify CHECKPOINT" in readme
        assert "| adapter in PEFT |" in readme
        assert f"of files that load in {precision}" in screen
    with started(VLLM, shlex.split(found["serve_command"]), Path("/"), 300) as server:
        assert verify_at(cli, server.client, "adapter", "adapter", DATA)["verified"]


def test_a_vllm_that_lacks_a_flag_runs_without_it_unless_it_is_the_users(vllm, cli, monkeypatch):
    vllm.replays("older")
    monkeypatch.setenv("VLLM_LACKS", "--lora-target-modules")
    [result] = cli("adapter", *IN_VLLM, "--set=lora_off=false").json()["results"]
    assert "lacks --lora-target-modules" in str(result["run_info"]["warnings"])
    assert "--lora-target-modules" not in result["meta_info"]["engine"]["flags"]
    monkeypatch.setenv("VLLM_LACKS", "--my-secret")
    ran = cli("adapter", *IN_VLLM, "--vllm-args=--my-secret swordfish")
    assert (ran.code, "unrecognized arguments: --my-secret <hidden>" in ran.err) == (1, True)
    assert "swordfish" not in ran.out + ran.err


@pytest.mark.parametrize(
    ("adapter", "said"),
    [
        (DORA, "cannot run DoRA unmerged. It can run the form merged, or lora"),
        (PREFIX, "cannot run PREFIX_TUNING"),
        (
            LORA | {"modules_to_save": ["norm"]},
            "modules_to_save unmerged. It can run the form merged",
        ),
        (LORA | {"init_lora_weights": "pissa"}, "a LoRA that changes its base"),
        (LORA | {"r": 513}, "a rank above 512"),
        (LORA | {"trainable_token_indices": [1]}, "trainable_token_indices"),
    ],
)
def test_what_vllm_would_refuse_is_said_before_it_starts(vllm, cli, experiment, adapter, said):
    ran = cli(experiment(adapter, engine="vllm"))
    assert (ran.code, said in " ".join(ran.err.split()), vllm.starts()) == (2, True, [])


def test_what_vllm_would_ignore_is_said_before_it_starts(vllm, cli):
    damaged_copies()
    assert "of its tensors load into nothing" in cli("partial", *IN_VLLM).err
    base = chats.loaded("base")
    base.resize_token_embeddings(330)
    config = peft.LoraConfig(target_modules=["q_proj"])
    peft.get_peft_model(base, config).save_pretrained("grown", save_embedding_layers=True)
    assert "a vocabulary of another size" in cli("grown", *IN_VLLM).err
    assert vllm.starts() == []


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ("--vllm-args=--host 0.0.0.0", "the run sets --host itself"),
        ("--vllm-args=float16", "begin with a flag"),
        ("--vllm-args=--dtype 'half", "No closing quotation"),
        ("--vllm=nothing", "--vllm nothing: no such program"),
    ],
)
def test_bad_options(vllm, cli, given, said):
    ran = cli("adapter", given)
    assert (ran.code, said in ran.err) == (2, True)


def test_secrets_are_told_from_flags_that_only_sound_like_them():
    words = ["--max-num-batched-tokens", "64", "--tokenizer", "t", "--hf_token=a", "--api-key", "b"]
    words += [
        "--model-loader-extra-config",
        '{"aws_secret_access_key": "c"}',
        "--x",
        "http://u:d@h",
    ]
    hidden = flags.as_words(flags.without_secrets(flags.users_flags(words)))
    assert hidden[1::2] == ["64", "t", *[flags.HIDDEN] * 4]


def test_servers_that_share_a_card_each_get_a_share_of_what_is_free(vllm, experiment, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(vllm_server, "output_of", lambda *_: "GPU-1, A card, 24000, 20000\n")
    on_a_card = vllm_server.Vllm(load_one(experiment(engine="vllm", device="auto")), print)
    assert [on_a_card.room_for(gib * 2**30) for gib in (1, 5, 40)] == [4, 2, 1]
    assert on_a_card.sharing_with(3) == {"--gpu-memory-utilization": ["0.25"]}
    assert on_a_card.describe().accelerator_type == "A card"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "number"),
    [("parent", signal.SIGINT), ("parent", signal.SIGKILL), ("worker", signal.SIGKILL)],
)
def test_neither_the_server_nor_its_child_is_left(vllm, spawn, monkeypatch, victim, number):
    monkeypatch.delenv("RECORD_FROM", raising=False)
    vllm.replays("nothing")
    run = spawn("adapter", *IN_VLLM)

    def family():
        assert run.poll() is None, run.communicate()
        found = run.children(recursive=True)
        return found if any(each.name() == "sleep" for each in found) else None

    processes = wait_for(family)
    (run if victim == "parent" else run.children()[0]).send_signal(number)
    run.communicate()

    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert wait_for(lambda: all(map(has_ended, processes)), 10)
