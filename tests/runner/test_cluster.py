"""A real Dask scheduler and two workers, all on 127.0.0.1."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
from support import ROOT, wait_for

from adapterbench import load
from adapterbench.experiment.loading import load_one
from adapterbench.runner.cluster import connect
from adapterbench.runner.suite import run_suite

pytestmark = pytest.mark.real_workers

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@pytest.fixture
def dask(tmp_path):
    signs, file, processes = tmp_path / "signs", tmp_path / "scheduler.json", []
    signs.mkdir()

    def start(*arguments):
        # A folder of its own stands for a host of its own, with its own device locks.
        (home := tmp_path / f"host-{len(processes)}").mkdir()
        own = {"TMPDIR": str(home), "SIGNS": str(signs)}
        own["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
        command = [sys.executable, "-m", "dask", *map(str, arguments), *LOOPBACK]
        log = subprocess.DEVNULL
        processes.append(subprocess.Popen(command, cwd=home, env=os.environ | own, stderr=log))

    try:
        start("scheduler", "--port", 0, "--scheduler-file", file)
        address = json.loads(wait_for(lambda: file.exists() and file.read_text()))["address"]
        for _ in range(2):
            start("worker", address, "--nthreads", 1, "--memory-limit", 0)
        with connect(address, print, False) as cluster:
            cluster.client.wait_for_workers(2, timeout=120)
        yield SimpleNamespace(address=address, signs=signs, scheduler=processes[0])
    finally:
        for process in processes:
            for child in psutil.Process(process.pid).children(True) if alive(process.pid) else ():
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            process.kill()
            process.wait()


def started(dask):
    """Of each run so far: the experiment, the Dask worker's process and the measuring one."""
    return [sign.name.split() for sign in dask.signs.glob("lora*")]


@pytest.mark.slow
def test_a_killed_worker_loses_no_result(dask, experiment, suite):
    experiments = [load_one(experiment(name=f"lora/{name}")) for name in "abcd"]
    with connect(dask.address, print, False) as cluster, ThreadPoolExecutor() as pool:
        executor = replace(cluster, job="jobs:wait_for_a_sign")
        outcomes = pool.submit(lambda: list(run_suite(experiments, executor, force=False)))
        try:
            wait_for(lambda: len(started(dask)) == 2)
            (name, worker, measuring), (_, other, _) = started(dask)
            assert worker != other
            psutil.Process(int(worker)).kill()
            wait_for(lambda: not alive(int(measuring)))
        finally:
            (dask.signs / "go").touch()
        assert len(outcomes.result(180)) == 4
    assert sorted(run[0] for run in started(dask)) == sorted([e.name for e in experiments] + [name])
    files = sorted(suite.glob("temporary_results/*.json"))
    assert [load(file).run_info.status for file in files] == ["success"] * 4


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_the_nanny_changes_nothing_leaving_stops_the_work_and_a_lost_scheduler_is_said(
    dask, experiment
):
    own = load_one(experiment())
    with connect(dask.address, print, False) as cluster:
        [outcome] = replace(cluster, job="jobs:tell_the_environment").run([own])
    added = set(outcome.result.run_info.warnings[0].split()) - set(os.environ)
    assert not added & {"MALLOC_TRIM_THRESHOLD_", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"}
    # The tests set this one themselves.
    assert "OMP_NUM_THREADS" in outcome.result.run_info.warnings[0]

    with connect(dask.address, print, False) as cluster:
        executor = replace(cluster, job="jobs:wait_for_a_sign")
        _future = executor._send(own, executor._workers()[0])
        [[_, _, measuring]] = wait_for(lambda: started(dask))
    wait_for(lambda: not alive(int(measuring)))

    lost = pytest.raises(ConnectionError, match="same command resumes")
    with lost, connect(dask.address, lambda line: dask.scheduler.kill(), False) as cluster:
        list(replace(cluster, job="jobs:wait_for_a_sign").run([own]))


@pytest.mark.slow
def test_a_trained_adapter_and_its_base_travel_and_are_cached(
    dask, experiment, suite, tiny_model, cli, repository, monkeypatch
):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    from adapterbench.runner.remote import JobBundle

    folder = experiment(model=shutil.copytree(tiny_model, suite / "model"))
    base = AutoModelForCausalLM.from_pretrained(tiny_model)
    get_peft_model(base, LoraConfig(init_lora_weights=False)).save_pretrained(folder)
    commit, unpatched = repository(), JobBundle.of

    def pack_and_hide(own):
        bundle = unpatched(own)
        for name in ("experiments", "model"):
            (suite / name).rename(suite / f".{name}")
        return bundle

    with monkeypatch.context() as patch:
        patch.setattr(JobBundle, "of", pack_and_hide)
        run = cli("experiments", "--cluster", dask.address)
    assert run.code == 0, run.err
    result = load(suite / "results/lora--tiny.json")
    assert (result.meta_info.adapter_weights, result.run_info.git.commit) == ("trained", commit)
    assert result.generation_info.quality["adapter"].unchanged is False
    for name in ("experiments", "model"):
        (suite / f".{name}").rename(suite / name)
    assert "1 cached" in cli("experiments", "--cluster", dask.address).out


def test_no_scheduler_and_no_dask(experiment, cli, monkeypatch):
    import socket

    monkeypatch.setattr("adapterbench.runner.cluster.CONNECT_TIMEOUT_S", 1)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        run = cli(experiment(), "--cluster", f"127.0.0.1:{unused.getsockname()[1]}")
    assert (run.code, "no Dask scheduler answers" in run.err) == (2, True)
    monkeypatch.setattr("adapterbench.commands.run.find_spec", lambda name: None)
    assert "pip install '.[cluster]'" in cli("experiments", "--cluster", "127.0.0.1:1").err


@pytest.mark.parametrize(
    ("address", "safe"),
    [
        *(("tls://node:8786", True), ("tcp://[::1]:8786", True), ("localhost:8786", True)),
        *(("tcp://10.0.0.1:8786", False), ("node:8786", False), ("ws://127.0.0.1.node", False)),
    ],
)
def test_an_open_connection_beyond_this_machine_must_be_asked_for(
    experiment, cli, monkeypatch, address, safe
):
    def client(address, timeout):
        raise OSError("it would have connected")

    monkeypatch.setattr("adapterbench.runner.cluster.Client", client)
    refusal = cli(experiment(), "--cluster", address).err
    assert ("would have connected" in refusal, "pass --plain-tcp" in refusal) == (safe, not safe)
    assert "would have connected" in cli(experiment(), "--cluster", address, "--plain-tcp").err
