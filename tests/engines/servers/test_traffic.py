"""Requests at a rate, on a made-up clock, against queues whose waits can be worked out."""

import math
from collections import Counter
from contextlib import closing
from statistics import fmean, stdev
from types import SimpleNamespace

import numpy as np
import pytest
from fake_servers import fake_server

from adapterbench import load
from adapterbench.analysis.highest_rates import highest_rates
from adapterbench.analysis.load import cost_of_enabling
from adapterbench.engines.servers import client, rates, traffic
from adapterbench.engines.servers.interface import Completion, Reply, Route
from adapterbench.engines.servers.overload import require_within_reach
from adapterbench.engines.servers.schedule import Schedule
from adapterbench.engines.servers.traffic import NoFigure, Served, Traffic
from adapterbench.schema.events import ENABLING, TRAFFIC, Measurements, Timed
from adapterbench.settings.values import LatencyTarget
from adapterbench.stats.samples import Generation

PROMPTS = [Completion(text, 2) for text in "abc"]


class OneQueue:
    """Stands in for `Sender` and the server's speed. It serves one request at a time."""

    def __init__(self, service=lambda: 0.1, late=0.0):
        self.time = self.free = 0.0
        self.service, self.late, self.sent = service, late, 0

    def now(self):
        return self.time

    def times(self, due):
        self.free = max(self.free, self.time) + self.service()
        return [self.free - due, 0.0]

    def send_at(self, due, ask):
        self.time, self.sent = max(self.time, due) + self.late, self.sent + 1
        ask()
        served = Served(self.times(due), self.time - due)
        end = due + sum(served.times)
        return SimpleNamespace(end=end, done=lambda: end <= self.time, result=lambda: served)

    def all_end(self, jobs, by=math.inf):
        end = max((job.end for job in jobs), default=self.time)
        self.time = max(self.time, min(end, by))
        return end <= by

    def close(self):
        pass


def first_tokens(schedule, sender):
    server = SimpleNamespace(complete=lambda *_: Reply([], 0, ""))
    arm, found = Traffic(schedule, Route(server), sender), []
    for number in range(schedule.blocks):
        found += arm.block(number).requests
        sender.time += 1000
    return [times[0] for times in found]


def test_arrivals_are_poisson_at_exactly_the_rate_and_repeat_by_seed():
    one, same, other = (Schedule(50, 100, PROMPTS, 1, seed) for seed in (1, 1, 2))
    gaps = np.diff([one.moment(index) for index in range(5001)])
    assert (fmean(gaps), stdev(gaps)) == (pytest.approx(0.02), pytest.approx(0.02, rel=0.05))
    assert one.moment(7) == same.moment(7) != other.moment(7)
    assert sorted(Counter(map(one.prompt, range(5000))).values()) == [1666, 1667, 1667]
    assert [n for block in range(one.blocks) for n in one.block(block)] == list(range(5000))


@pytest.mark.parametrize(("skew", "counts"), [(1, [600, 300, 200]), (0, [367, 367, 367])])
def test_the_mix_is_skewed_or_even(skew, counts):
    ranks = Schedule(11, 100, PROMPTS, skew, 0).ranks(3)
    assert [ranks.count(rank) for rank in range(3)] == pytest.approx(counts, abs=1)
    assert ranks != sorted(ranks)


@pytest.mark.parametrize("rate", [2, 5, 8])
def test_pauses_for_other_arms_change_no_wait(rate):
    schedule, free, expected = Schedule(rate, 60, PROMPTS, 1, 3), 0, []
    for index in range(schedule.count):
        free = max(free, schedule.moment(index)) + 0.1
        expected.append(free - schedule.moment(index))
    assert first_tokens(schedule, OneQueue()) == pytest.approx(expected)


def test_a_server_that_is_never_idle_is_cut_and_its_load_brought_back():
    class Batching(OneQueue):
        """A first token takes a millisecond for each request of the last two seconds."""

        def times(self, due):
            arrivals.append(due)
            return [0.001 * sum(due - at < 2 for at in arrivals[-200:]), 2.0]

    arrivals, schedule, sender = [], Schedule(20, 100, PROMPTS, 1, 0), Batching()
    found = first_tokens(schedule, sender)
    moments = np.array([schedule.moment(index) for index in range(2000)])
    assert found == pytest.approx(
        [0.001 * sum(at - moments[: n + 1] < 2) for n, at in enumerate(moments)]
    )
    assert sum(np.diff(arrivals) > 1000) >= 4


@pytest.mark.parametrize(("rate", "most_sent"), [(11.5, 4000), (30, 300)])
def test_falling_behind_gives_the_capacity_and_no_figure(rate, most_sent):
    with pytest.raises(NoFigure, match="fell behind") as end:
        first_tokens(Schedule(rate, 30, PROMPTS, 1, 0), sender := OneQueue())
    assert end.value.capacity == pytest.approx(10, rel=0.07)
    assert (sender.sent < most_sent, sender.time >= sender.free) == (True, True)


def test_a_rate_far_beyond_the_server_is_seen_in_a_few_requests():
    route = Route(SimpleNamespace(complete=lambda *_: Reply([], 0, "")))
    sender = OneQueue(lambda: 0.8)
    with pytest.raises(NoFigure, match=r"overloads the server, which gets through 1\.25 a second"):
        require_within_reach(Schedule(40, 20, PROMPTS, 1, 0), route, sender)
    assert sender.time < 15


def test_a_slow_server_that_batches_well_is_no_overload():
    class Batching(OneQueue):
        def times(self, due):
            return [0.1, 5.0]

    route, sender = Route(SimpleNamespace(complete=lambda *_: Reply([], 0, ""))), Batching()
    require_within_reach(Schedule(40, 20, PROMPTS, 1, 0), route, sender)
    assert sender.sent == 1 + 3 + 9 + 27 + 81


def test_a_late_client_gives_no_figure_and_a_little_lateness_counts_as_latency():
    schedule = Schedule(1, 60, PROMPTS, 1, 0)
    with pytest.raises(NoFigure, match="could not keep its schedule") as end:
        first_tokens(schedule, OneQueue(late=0.05))
    assert end.value.capacity is None
    assert min(first_tokens(schedule, OneQueue(late=0.002))) == pytest.approx(0.102)


@pytest.fixture
def server():
    with fake_server("vllm") as state:
        yield state


@pytest.fixture
def sweep(cli, experiment, server):
    def run(*more, **settings):
        names = ["--base-name=base", "--adapter-name=sql", "--adapter-name=chat"]
        folder = experiment(device="auto", arms=["adapter"], **settings)
        return cli(folder, "--endpoint", server.url, *names, *more)

    return run


@pytest.fixture
def in_one_queue(monkeypatch, server):
    """The base takes 100 ms, and an adapter 125."""

    def service():
        return 0.1 if server.requests[-1]["adapter"] == "base" else 0.125

    monkeypatch.setattr(rates, "Sender", lambda: OneQueue(service))


def test_a_sweep_with_a_target(sweep, in_one_queue, server, cli, suite):
    ran = sweep("--set=latency_target.first_token_ms=300", request_rate=[20, 0.5, 50], traffic_s=3)
    result = load(suite / "temporary_results/lora--tiny.json")
    rows = {(row.request_rate, row.arm): row for row in result.concurrency}
    assert set(rows) == {(rate, arm) for rate in (0.5, 20) for arm in ("base", "adapter", "mixed")}
    slow, fast = rows[0.5, "adapter"], rows[20, "base"]
    assert slow.time_to_first_token.change_pct == pytest.approx(25, abs=3)
    assert (slow.requests_per_second.value, slow.within_target) == (pytest.approx(0.5, rel=0.01), 1)
    assert (fast.time_to_first_token, "fell behind" in fast.ended) == (None, True)
    base, adapter, mixed = result.highest_rates
    assert 0.5 < adapter.request_rate == mixed.request_rate < base.request_rate < 10
    assert all(each.range[0] < each.request_rate < each.range[1] for each in result.highest_rates)
    assert (ran.code, f"target: {base.request_rate:.3g} with the base (" in ran.said) == (0, True)
    assert "No figure for mixed from 20 a second up. The server fell behind" in ran.said
    assert max(map(len, ran.out.splitlines())) <= 80
    cli("report", "temporary_results", "-o", "r.html")
    page = (suite / "r.html").read_text()
    assert (page.count("Requests a second</text>"), page.count('stroke-dasharray="4,4"')) == (4, 1)


def test_a_refusal_ends_its_own_arm_at_that_rate(sweep, server, monkeypatch):
    monkeypatch.setattr(traffic, "_why_unpunctual", lambda *_: None)
    monkeypatch.setattr(Traffic, "_queue_grew", lambda self: False)
    block = Traffic.block

    def refusing_at_the_second_rate(self, number):
        if self._schedule.rate == 400:
            server.fault = lambda body, name: 429 if name == "chat" else None
        return block(self, number)

    monkeypatch.setattr(Traffic, "block", refusing_at_the_second_rate)
    settings = {"traffic_s": 0.01, "latency_target": {"between_tokens_ms": 1e6}}
    [result] = sweep("--json", request_rate=[300, 400], **settings).json()["results"]
    rows = [(row["request_rate"], row["arm"], row["requests"]) for row in result["concurrency"]]
    assert rows[2:] == [
        (300, "mixed", 24),
        (400, "base", 24),
        (400, "adapter", 24),
        (400, "mixed", None),
    ]
    assert "limits the rate (429)" in result["concurrency"][-1]["ended"]
    found = [
        (each["request_rate"], each["is_least"], each["range"][1])
        for each in result["highest_rates"]
    ]
    assert found == [(400, True, None), (400, True, None), (300, True, None)]


def test_requests_that_fail_at_the_lowest_rate_fail_the_run(sweep, server, monkeypatch):
    block = Traffic.block

    def refusing(self, number):
        server.fault = lambda body, name: 500 if name == "sql" else None
        return block(self, number)

    monkeypatch.setattr(traffic, "_why_unpunctual", lambda *_: None)
    monkeypatch.setattr(Traffic, "_queue_grew", lambda self: False)
    monkeypatch.setattr(Traffic, "block", refusing)
    ran = sweep("--json", request_rate=[300, 400], traffic_s=0.01)
    run = ran.json()["results"][0]["run_info"]
    assert (ran.code, run["status"]) == (1, "failed")
    assert "failed at the lowest rate" in run["error"]


@pytest.mark.parametrize("seed", range(3))
def test_the_highest_rate_of_a_known_queue(seed):
    """With exponential service at 10 a second, 90% are done within ln(10) / (10 - rate)."""
    measured, target = Measurements(), LatencyTarget(first_token_ms=1000 * math.log(10) / 4)
    rng = np.random.default_rng(100 + seed)
    for rate in (4, 7):
        schedule = Schedule(rate, 1500, PROMPTS, 1, seed)
        server = SimpleNamespace(complete=lambda *_: None)
        arm = Traffic(schedule, Route(server), OneQueue(lambda: rng.exponential(0.1)))
        for number in range(schedule.blocks):
            blocks = {"base": arm.block(number)}
            measured.add(Timed(Generation(str(rate), number, 1, {}), blocks, TRAFFIC))
    [found] = highest_rates(measured, target)
    assert found.range[0] < 6 < found.range[1]
    assert found.request_rate == pytest.approx(6, rel=0.06)


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"request_rate": 0}, "request_rate"),
        ({"request_rate": 1000, "traffic_s": 101}, "over 100,000 requests"),
        ({"latency_target": {"first_token_ms": 5}}, "a target needs rates"),
        ({"request_rate": 1, "latency_target": {"share": 0.99}}, "give first_token_ms"),
        ({"request_rate": 1.5}, "request_rate: needs a server"),
    ],
)
def test_bad_settings(cli, experiment, settings, problem):
    ran = cli(experiment(**settings))
    assert (ran.code, problem in ran.err) == (2, True)


@pytest.fixture
def lora_off(server, monkeypatch):
    """A request takes 1 s there. With LoRA on, the base takes 1.2 s and an adapter 1.8."""
    now = [0.0]

    def tick(seconds):
        now[0] += seconds

    with fake_server("vllm") as other:
        other.adapters, other.fault = {}, lambda body, name: tick(1)
        server.fault = lambda body, name: tick(1.2 if name == "base" else 1.8)
        monkeypatch.setattr(client, "time", SimpleNamespace(perf_counter=lambda: now[0]))
        yield other


def test_the_cost_is_parted_into_enabling_and_using(sweep, lora_off, suite):
    ran = sweep("--base-endpoint", lora_off.url)
    found = load(suite / "temporary_results/lora--tiny.json").enabling_lora
    parts = [found.enabling, found.using, found.total]
    assert [part.overhead_pct for part in parts] == pytest.approx([20, 50, 80], abs=0.1)
    assert found.enabling.overhead_ci_pct[0] < 20 - 1.96 * found.between_processes_sd
    assert "Enabling LoRA changes the base's own time by +20.0%" in ran.said
    assert "may pay" not in ran.said


def test_a_second_server_must_have_the_same_base(sweep, lora_off):
    lora_off.adapters = {"base": 3}
    ran = sweep("--base-endpoint", lora_off.url)
    assert (ran.code, "has another base than the first" in ran.err) == (1, True)


def test_a_second_server_with_adapters_is_called_a_control(sweep, server, cli):
    assert "is then only a control" in sweep("--base-endpoint", server.url).said
    assert "--base-endpoint: give an address" in sweep("--base-endpoint", "localhost").err


def test_a_control_that_differs_widens_the_interval():
    measured = Measurements()
    for _ in range(3):
        times = {"lora-off": [[1.0]], "lora-off-again": [[1.08]], "base": [[1.1]]}
        measured.add(Timed(Generation("short", 0, 1, {"prefill": times}), {}, ENABLING))
    found = cost_of_enabling(measured, None)
    assert (found.between_processes_sd, found.enabling.verdict) == (pytest.approx(8), "unsure")


def test_requests_under_way_share_no_pool_and_later_ones_reuse_theirs(server):
    with closing(client.Client(server.url, None, 5)) as own:
        with own._line() as one, own._line() as other:
            assert one is not other
        with own._line() as later:
            assert later is one
