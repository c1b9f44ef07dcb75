import sys
import time
from dataclasses import replace

import pytest
import torch
from support import ignore, screen_of

from adapterbench.engines.transformers.passes import highwater
from adapterbench.engines.transformers.passes.bench import set_up
from adapterbench.engines.transformers.passes.memory import measure_memory
from adapterbench.engines.transformers.passes.untimed import SkippedProducts
from adapterbench.experiment.loading import load_one
from adapterbench.files import MIB
from adapterbench.runner import run_experiment
from adapterbench.schema.events import Measurements, Peak
from benchmarks.small_model import LORA, save_small_model

pytestmark = pytest.mark.weighs_ram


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
    brief = {"prompts": {"short": ["Hi there"]}, "max_new_tokens": 2}
    found = peaks(experiment(arms=["adapter", "merged", "control"], **brief), plant)
    extra = {name: peak.ram - found["base"].ram for name, peak in found.items()}
    assert extra == pytest.approx(dict.fromkeys(found, 0) | {arm: 256}, abs=16)


def test_weights_that_only_another_arm_holds_are_not_billed(experiment, tmp_path):
    model = save_small_model(tmp_path / "wide", hidden_size=1024, intermediate_size=2048)
    adapter = LORA | {"target_modules": "all-linear"}
    found = peaks(experiment(adapter, model=model, prompts={"short": ["Hi"]}))
    assert found["base"].process_ram - found["base"].ram == pytest.approx(146, abs=3)
    assert found["merged"].ram == pytest.approx(found["base"].ram, abs=16)


def test_only_one_arm_runs_at_a_time(experiment):
    log = []

    def record(bench):
        def logged(arm):
            def run(model, request, callbacks):
                log.append((arm.name, request.size))
                arm.run(model, request, callbacks)

            return replace(arm, run=run)

        bench.arms[:] = map(logged, bench.arms)

    peaks(experiment(arms=["adapter"]), record)
    assert log == [("base", 8), ("adapter", 8), ("base", 64), ("adapter", 64)]


@pytest.mark.slow
@pytest.mark.real_workers
@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_each_arm_is_measured_in_a_process_of_its_own(experiment, tmp_path):
    model = save_small_model(tmp_path / "wide", hidden_size=1024, intermediate_size=2048)
    settings = {"quality": False, "num_inference_runs": 1, "num_threads": 2}
    settings |= {"prompts": {"short": ["Hi there"]}}
    folder = experiment(LORA | {"target_modules": "all-linear"}, model=model, **settings)
    result = run_experiment(load_one(folder), job="jobs:measure_with_a_hoarding_adapter").result
    memory, arms = result.generation_info.memory, result.generation_info.arms
    base, adapter, merged = (arm.peak_ram_memory_mb for arm in arms.values())
    assert (memory.method, adapter - base) == ("own process", pytest.approx(200, abs=20))
    assert merged == pytest.approx(adapter, abs=20)
    assert "Timed on 2 threads." in result.run_info.warnings
    # The worker at its start has imported the same, and the weights take 146 MiB.
    assert base == pytest.approx(memory.memory_logs[0].ram_mb + 146, abs=60)
    assert memory.ram_resolution_mb == round(0.03 * max(base, adapter, merged))
    assert f"{adapter - base:.0f} more than the base's" in screen_of(result)


def test_a_product_is_computed_once_for_each_shape_and_then_only_allocated():
    products, weight = SkippedProducts(), torch.ones(256, 256)
    first, again = (products(torch.ones(1, 40, 256), weight) for _ in range(2))
    assert (first == 256).all() and not (again == 256).any()
    assert (again.shape, again.dtype) == (first.shape, first.dtype)
    for rows, columns in [(41, 256), (1, 256), (1, 256), (40, 8), (40, 8)]:
        assert (products(torch.ones(1, rows, 256), weight[:columns]) == 256).all()
