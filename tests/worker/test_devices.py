import time
from types import SimpleNamespace

import pytest
import torch
from fake_gpus import only, two_xpus

from adapterbench.engines.transformers.passes.highwater import HighWater
from adapterbench.schema.events import Measurements
from adapterbench.worker.devices import Device, select_device
from adapterbench.worker.timing import evidence


def peak_during(work, device):
    with HighWater(device) as water:
        work()
    return water.peak


def test_several_xpus_are_one_device(monkeypatch):
    state = two_xpus(monkeypatch)
    device = select_device("auto")
    assert device.placement() == {"device_map": "sequential", "max_memory": {0: 800, 1: 1600}}
    peak = peak_during(lambda: state.peak.__setitem__(1, 50), device)
    assert (peak.allocated, peak.reserved, state.synchronized) == (60, 120, [0, 1])
    assert device.describe().num_accelerators == 2
    device.narrow_to({torch.device("xpu:0")})
    assert (device.usage(), device.describe().accelerator_memory_mb) == ((10, 20), 1024)


def test_mps_has_no_high_water_mark_and_is_polled(monkeypatch):
    only(monkeypatch, "mps")
    held = [5]
    for name in ("synchronize", "empty_cache"):
        monkeypatch.setattr(torch.mps, name, lambda: None)
    for name in ("current_allocated_memory", "driver_allocated_memory"):
        monkeypatch.setattr(torch.mps, name, lambda: held[-1])

    def work():
        held.append(70)
        time.sleep(0.3)
        held.pop()

    assert peak_during(work, select_device("auto")).allocated == 70


def warnings_while_timing(device):
    measured = Measurements()
    with evidence.watching_neighbours(device, measured.add):
        pass
    return measured.warnings


@pytest.mark.parametrize(("cpu_seconds", "warned"), [(0.1, False), (9.0, True)])
def test_a_busy_machine_is_reported(monkeypatch, cpu_seconds, warned):
    monkeypatch.setattr(evidence, "time", SimpleNamespace(monotonic=iter([0, 10]).__next__))
    monkeypatch.setattr(evidence, "_cpu_seconds_of_others", iter([0, cpu_seconds]).__next__)
    monkeypatch.setattr(evidence, "usable_cores", lambda: 2)
    assert any("0.9 of 2 cores" in text for text in warnings_while_timing(Device())) is warned
