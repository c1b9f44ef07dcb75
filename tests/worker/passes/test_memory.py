import time
from dataclasses import replace

import pytest
import torch
from support import ignore

from adapterbench.experiment import load_one
from adapterbench.files import MIB
from adapterbench.schema.messages import Measurements, Peak
from adapterbench.worker.passes import highwater
from adapterbench.worker.passes.bench import set_up
from adapterbench.worker.passes.memory import measure_memory
from benchmarks.small_model import LORA, save_small_model


def peaks(folder, prepare=ignore):
    measured = Measurements()
    with set_up(load_one(folder), ignore) as bench:
        prepare(bench)
        measure_memory(bench.arms, bench.requests, bench.device, measured.add)
    return {peak.arm: peak for peak in measured.of_kind(Peak)}


@pytest.mark.parametrize("arm", ["adapter", "merged"])
@pytest.mark.parametrize("how", ["freed", "leaked", "freed, and polled for"])
def test_a_planted_allocation_shows_in_its_arm_alone(experiment, monkeypatch, arm, how):
    leaked = []

    def allocate(module, args):
        if args[0].shape[1] == 1 and not leaked:
            block = torch.ones(256 * MIB, dtype=torch.uint8)
            leaked.extend([block] * (how == "leaked"))
            time.sleep(0.1 * ("polled" in how))

    def plant(bench):
        [model] = [each.model for each in bench.arms if each.name == arm]
        model.get_input_embeddings().register_forward_pre_hook(allocate)

    if "polled" in how:
        monkeypatch.setattr(highwater, "reset_mark", lambda: False)
    found = peaks(experiment(arms=["adapter", "merged", "control"]), plant)
    extra = {name: peak.ram - found["base"].ram for name, peak in found.items()}
    assert extra == pytest.approx(dict.fromkeys(found, 0) | {arm: 256}, abs=16)


def test_weights_that_only_another_arm_holds_are_not_billed(experiment, tmp_path):
    model = save_small_model(tmp_path / "wide", hidden_size=1024, intermediate_size=2048)
    found = peaks(experiment(LORA | {"target_modules": "all-linear"}, model=model))
    assert found["base"].process_ram - found["base"].ram == pytest.approx(146, abs=3)
    assert found["merged"].ram == pytest.approx(found["base"].ram, abs=16)


def test_only_one_arm_runs_at_a_time(experiment):
    log = []

    def record(bench):
        def logged(arm):
            return replace(
                arm, run=lambda _, request, callbacks: log.append((arm.name, request.size))
            )

        bench.arms[:] = map(logged, bench.arms)

    peaks(experiment(arms=["adapter"]), record)
    assert log == [("base", 8), ("adapter", 8), ("base", 64), ("adapter", 64)]
