import pytest
import torch
from support import run_here, screen_of

from adapterbench.worker import devices, host
from adapterbench.worker.timing import evidence

VERSION_1 = {"cpu/cpu.cfs_quota_us": "250000", "cpu/cpu.cfs_period_us": "100000"}


@pytest.fixture
def container(tmp_path, monkeypatch):
    def limit(files):
        (tmp_path / "cpu").mkdir()
        for name, text in files.items():
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(host, "CGROUP", tmp_path)
    monkeypatch.setattr(host, "usable_cores", lambda: 64)
    return limit


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({"cpu.max": "400000 100000"}, 4),
        ({"cpu.max": "50000 100000"}, 1),
        (VERSION_1, 2),
        ({"cpu.max": "max 100000"}, None),
        (VERSION_1 | {"cpu/cpu.cfs_quota_us": "-1"}, None),
        ({}, None),
    ],
)
def test_threads_follow_a_containers_quota(container, monkeypatch, files, threads):
    container(files)
    chosen = [None]
    monkeypatch.setattr(devices, "is_worker", lambda: True)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 32)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    devices.open_device("cpu", None)
    assert chosen[-1] == threads
    devices.open_device("cpu", 8)
    assert chosen[-1] == 8


def test_a_result_tells_of_a_quota_and_of_a_system_without_evidence(
    container, experiment, monkeypatch
):
    container({"cpu.max": "150000 100000"})
    monkeypatch.delenv(evidence.WITHOUT)
    monkeypatch.setattr(evidence, "_schedstats_of_busiest_threads", lambda pid: [])
    screen = screen_of(run_here(experiment(arms=["adapter"], quality=False)))
    assert "a CPU quota of 1.5" in screen
    assert "keeps no record of when other work held a core" in screen
