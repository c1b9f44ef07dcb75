import itertools
import json
import shutil
import socket
import threading
from pathlib import Path

import pytest
from checkpoints import edit_config, write_rows
from fake_servers import fake_server

from adapterbench.analysis.load import under_load
from adapterbench.engines.servers import client
from adapterbench.engines.servers.interface import times_between
from adapterbench.schema.events import LOAD, LoadBlock, Measurements, Timed
from adapterbench.stats.samples import Generation
from adapterbench.worker.devices import Device

KEY = "sk-very-secret"


@pytest.fixture
def server(request):
    with fake_server(getattr(request, "param", "vllm")) as state:
        yield state


@pytest.fixture
def measure(cli, experiment, server):
    def run(*more, names=("--base-name", "base", "--adapter-name", "sql"), **settings):
        folder = experiment(device="auto", **settings)
        return cli(folder, "--endpoint", f"{server.url}/v1/", *names, *more, "--json")

    return run


@pytest.mark.parametrize("server", ["vllm", "sglang"], indirect=True)
def test_each_server_is_asked_for_its_adapter_in_its_own_way(measure, server):
    ran = measure(arms=["adapter", "merged", "control"])
    [result] = ran.json()["results"]
    arms, meta = result["generation_info"]["arms"], result["meta_info"]
    assert (ran.code, meta["engine"]) == (0, {"name": server.kind, "version": "9.9", "flags": None})
    assert (meta["model_id"], arms["adapter"]["phases"]["decode"]["steps"]) == ("base", 3)
    assert "second server" in arms["merged"]["skipped"]
    assert "may pay for LoRA being enabled" in str(result["run_info"]["warnings"])
    quality = result["generation_info"]["quality"]
    assert (quality["adapter"]["unchanged"], quality["control"]["unchanged"]) == (False, True)
    timed = [body for body in server.requests if body["max_tokens"] == 4]
    assert [body["adapter"] for body in timed].count("sql") * 3 == len(timed)
    assert len({tuple(body["prompt"].split()[:10]) for body in timed}) == len(timed)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (429, "limits the rate (429): No, Bearer <key> It did so 5 times"),
        (500, "refuses /v1/completions (500). It reads: No, Bearer <key>"),
        ("cuts", "cut a stream short"),
        ("stalls", "stalled: it sent nothing for request_timeout_s=1"),
        ("fails", "failed in mid-stream. It reads: CUDA is gone"),
        ("stops early", "made 3 tokens where 4 were asked for"),
        ("reads more", "so their work differs"),
        ("caches", "took 32 tokens of a prompt from a cache"),
        ("counts nothing", "counts no tokens"),
        ("counts no output", "counts no tokens"),
        ("pings", "stalled: it sent nothing for request_timeout_s=1"),
        ("has another layout", "unlike OpenAI's API: its reply has another layout"),
        ("sends one event", "a whole reply as one event"),
    ],
)
def test_a_fault_is_saved_with_its_cause(measure, server, monkeypatch, suite, fault, cause):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server.key, seen = KEY, itertools.count()
    server.fault = lambda body, name: (
        fault if name == "sql" and body["max_tokens"] > 1 and next(seen) >= 3 else None
    )
    ran = measure(
        "--api-key-env",
        "OPENAI_API_KEY",
        request_timeout_s=1 if fault in ("stalls", "pings") else 60,
    )
    saved = (suite / "temporary_results/lora--tiny.json").read_text()
    run = json.loads(saved)["run_info"]
    assert (ran.code, run["status"], run["stage"]) == (1, "failed", "timing")
    assert cause in run["error"]
    assert json.loads(saved)["generation_info"]["sampling"]["generations"] == 2
    assert KEY not in saved + ran.out + ran.err


def test_a_round_with_a_retried_request_is_not_timed(measure, server, monkeypatch):
    now, seen = [0.0], itertools.count()

    def fault(body, name):
        refused = name == "sql" and body["max_tokens"] > 1 and next(seen) == 2
        now[0] += 1000 if refused else 1
        return 429 if refused else None

    server.fault = fault
    monkeypatch.setattr(client, "time", type("", (), {"perf_counter": lambda: now[0]}))
    monkeypatch.setattr("adapterbench.worker.timing.loop.time.sleep", id)
    [result] = measure().json()["results"]
    arms = result["generation_info"]["arms"]
    assert (arms["adapter"]["total_time"], arms["base"]["total_time"]) == pytest.approx((1, 1))
    assert result["generation_info"]["sampling"]["timed_s"] == 12
    assert "run again, whole" in str(result["run_info"]["warnings"])


@pytest.mark.parametrize("idle", ["sql", "chat"])
def test_an_adapter_that_changes_nothing_fails_the_run(measure, server, idle):
    server.adapters[idle] = 0
    ran = measure("--adapter-name", "chat", concurrency=2)
    assert ran.code == 1
    assert "are the base's, so the server did not apply it" in ran.err


@pytest.mark.parametrize(
    ("names", "problem"),
    [
        (["--base-name", "base", "--adapter-name", "sqll"], 'Did you mean "sql"?'),
        (["--base-name", "base", "--adapter-name", "base"], "the server has none so named"),
        (["--base-name", "chat", "--adapter-name", "sql"], 'is an adapter of "base"'),
        (["--base-name", "base"], "needs --base-name and --adapter-name"),
        (["--base-name", "a", "--adapter-name", "b", "--endpoint", "localhost:1"], "such as http"),
        (
            ["--base-name", "a", "--adapter-name", "b", "--endpoint", "http://a:pw@localhost"],
            "no password",
        ),
    ],
)
def test_bad_names_and_addresses(measure, names, problem):
    ran = measure(names=names)
    assert (ran.code, problem in ran.err, "pw" in ran.err) == (2, True, False)


def test_a_wrong_key_and_a_closed_port(measure, server, monkeypatch):
    server.key = "other"
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    ran = measure("--api-key-env", "OPENAI_API_KEY")
    assert (ran.code, "did not take the key" in ran.err, KEY in ran.err) == (
        1,
        True,
        False,
    )
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        server.url = f"http://127.0.0.1:{ours.getsockname()[1]}"
        assert "cannot be reached" in measure().err


def test_a_connection_that_the_server_has_just_closed_is_opened_again(measure, server):
    seen = itertools.count()
    server.fault = lambda body, name: "hangs up" if next(seen) == 3 else None
    assert measure().code == 0


def test_a_run_without_trained_weights_says_that_it_verified_nothing(measure):
    [result] = measure().json()["results"]
    assert result["generation_info"]["arms"]["adapter"]["verification"]["verified"] is None
    assert "not verified for adapter: the folder has no trained" in str(
        result["run_info"]["warnings"]
    )


@pytest.mark.parametrize("base", ["/no/such/folder", "too large"])
def test_a_run_goes_on_without_the_base_of_its_weights(cli, server, labellers, monkeypatch, base):
    folder = shutil.copytree(labellers / "good", "good")
    if base == "too large":
        monkeypatch.setattr(Device, "free_bytes", lambda device: 1000)
    else:
        edit_config(Path(folder), base_model_name_or_path=base)
    names = ["--base-name=base", "--adapter-name=sql", "--set=num_inference_runs=1"]
    ran = cli(folder, "--endpoint", server.url, *names)
    assert (ran.code, "The server was not verified" in ran.said, base in ran.said) == (
        0,
        True,
        True,
    )


def test_a_folder_cannot_name_a_server(cli, experiment):
    assert "unknown key" in cli(experiment(endpoint="http://127.0.0.1:9")).err
    assert "only --endpoint URL can name a server" in cli(experiment(engine="endpoint")).err


def test_under_load_with_one_adapter_and_mixed(measure, server, cli, suite):
    [result] = measure("--adapter-name", "chat", concurrency=[3, 1]).json()["results"]
    rows = [(row["clients"], row["arm"], row["adapters"]) for row in result["concurrency"]]
    assert rows == [
        (n, *arm) for n in (1, 3) for arm in (("base", 0), ("adapter", 1), ("mixed", 2))
    ]
    timed = [body["adapter"] for body in server.requests if body["max_tokens"] == 4]
    assert timed.count("chat") == 3 * (1 + 3)
    for name in ("r.html", "r.md"):
        cli("report", "temporary_results", "-o", name)
        assert "lora--tiny under load" in (suite / name).read_text().replace("`", "")
    assert (suite / "r.html").read_text().count("Clients at once</text>") == 4


def test_figures_under_load():
    measured = Measurements()
    for drift, slip in ((1, 1.0), (2, 1.01), (1.5, 0.99), (3, 1.0)):
        base = [[drift * 0.5, *[drift * 0.1] * 10]] * 2
        slow = [[slip * drift, *[slip * drift * 0.12] * 9, drift * slip * 0.32]] * 2
        blocks = {
            "base": LoadBlock(0, 1.5 * drift, base),
            "adapter": LoadBlock(1, 2.4 * drift * slip, slow),
        }
        measured.add(Timed(Generation("2", 0, 2, {}), blocks, LOAD))
    base, adapter = under_load(measured)
    assert base.time_between_tokens.value == pytest.approx(0.1875)
    expected = {
        "time_to_first_token": 100,
        "time_between_tokens": 40,
        "time_between_tokens_p99": 220,
        "tokens_per_second": -37.5,
    }
    for key, change in expected.items():
        low, high = adapter[key].change_ci_pct
        assert change - 12 < low < change < high < change + 12


def test_tokens_that_come_together_share_their_time():
    assert times_between([1.0, 2.0, 5.0], 5) == [1.0, 0.5, 0.5, 1.5, 1.5]
    assert times_between([1.0, 2.0, 2.1], 2) == [1.0, 1.0]


def test_only_a_key_that_was_named_is_sent(measure, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server.key = KEY
    unnamed = measure()
    assert (unnamed.code, "(401). No key was sent. Name the variable" in unnamed.err) == (1, True)
    mistaken = measure("--api-key-env", KEY)
    assert (mistaken.code, KEY in mistaken.err) == (2, False)
    assert measure("--api-key-env", "OPENAI_API_KEY").code == 0


def test_unicodes_line_ends_in_a_token_and_log_probabilities_without_ids(measure, server):
    server.token, server.like_ollama = "a\u2028b\x85", True
    [result] = measure().json()["results"]
    info = result["generation_info"]
    assert info["by_category"]["short"]["samples"][0]["generated_text"]["base"] == 4 * server.token
    assert info["quality"]["adapter"]["unchanged"] is False


def test_each_arms_answers_are_marked(measure, server, suite):
    rows = [{"prompt": f"Case {n}:", "completion": " yes" if n % 4 else " no"} for n in range(8)]
    server.answers = {"sql": " yes\nAnd so on"}
    ran = measure(f"--set=dataset={write_rows(suite / 'd.jsonl', rows)}", prompts_file=None)
    quality = ran.json()["results"][0]["generation_info"]["quality"]
    assert [quality[arm]["exact_match"] for arm in ("base", "adapter")] == [0, 0.75]


def test_answers_are_asked_for_side_by_side_and_a_refused_row_costs_one(measure, server, suite):
    rows = [{"prompt": f"Case {n}:", "completion": " yes"} for n in range(8)]
    four_at_once = threading.Barrier(4, timeout=30)

    def on_question(body):
        four_at_once.wait()
        return "too long" if body["prompt"] == "Case 5:" else None

    server.answers = {"sql": " yes"}
    server.on_question = on_question
    ran = measure(f"--set=dataset={write_rows(suite / 'd.jsonl', rows)}", prompts_file=None)
    [result] = ran.json()["results"]
    assert (ran.code, result["generation_info"]["matches"]["correct"]["adapter"]) == (0, [1] * 7)
    assert "leave out 1 of 8 rows. The first is line 6" in str(result["run_info"]["warnings"])
