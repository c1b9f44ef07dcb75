"""Which cards a run takes, in which dtype, and what it does when they are full."""

from unittest.mock import Mock

import pytest
import torch
import transformers as hf
from fake_gpus import driver_says
from support import ignore, run_here

import utils
from adapterbench.engines.transformers.passes import meters
from adapterbench.engines.transformers.passes.bench import set_up
from adapterbench.engines.transformers.passes.highwater import HighWater
from adapterbench.experiment.loading import load_one
from adapterbench.schema.events import Measurements
from adapterbench.worker.devices import open_device, select_device
from adapterbench.worker.main import failure_of
from adapterbench.worker.timing.evidence import watching_neighbours
from benchmarks.small_model import LORA, save_small_model

MIB = 2**20


def test_several_cards_are_one_device(cards, leave_free):
    leave_free(10 * MIB)
    leave_free(20 * MIB, index=1)
    device = select_device("auto")
    room = {0: 8 * MIB, 1: 16 * MIB}
    assert device.placement() == {"device_map": "sequential", "max_memory": room}
    held = device.usage()[0]
    with HighWater(device) as water:
        for index in range(2):
            torch.empty((index + 1) * MIB, dtype=torch.uint8, device=index)
    assert (water.peak.allocated, water.peak.reserved) == (held + 3 * MIB, held + 3 * MIB)
    assert device.describe().num_accelerators == 2
    device.narrow_to({torch.device("cuda:0")})
    assert device.usage()[0] == cards[0].allocated
    assert device.describe().accelerator_memory_mb == round(cards[0].capacity / MIB)


def test_one_card_by_number(cards):
    assert select_device("cuda:1").placement() == {"device_map": {"": "cuda:1"}}
    with pytest.raises(LookupError, match="last one is cuda:1"):
        select_device("cuda:2")
    with pytest.raises(LookupError, match="Use cuda or cpu"):
        select_device("mps")


def test_auto_takes_the_freest_card_and_more_only_if_needed(cards, leave_free, monkeypatch, suite):
    leave_free(1000)
    leave_free(2000, index=1)
    driver_says(monkeypatch, suite, "GPU-pretend-0, 1000", "GPU-pretend-1, 2000")
    cards[0].has_context = False
    device = open_device("auto", None)
    device.make_room(lambda: 1500)
    assert (device.placement(), cards[0].has_context) == ({"device_map": {"": "cuda:1"}}, False)
    device.make_room(lambda: 1700)
    assert device.placement()["max_memory"] == {1: 1600, 0: 800}


def test_one_card_stamps_without_waiting_and_several_wait(cards, monkeypatch):
    waited_for, synchronize = [], torch.cuda.synchronize
    monkeypatch.setattr(torch.cuda, "synchronize", waited_for.append)
    one, both, clock = select_device("cuda:1"), select_device("cuda"), iter([1, 4]).__next__
    # The first kernel keeps the card busy until both stamps are in its queue.
    cards[1].kernel_seconds = 0.5
    tensor = torch.empty(1, device=1).zero_()
    start = one.stamp(clock)
    tensor.add_(1)
    end = one.stamp(clock)
    synchronize(1)
    assert (one.between(start, end), waited_for) == (pytest.approx(0.5), [])
    assert (both.between(both.stamp(clock), both.stamp(clock)), waited_for) == (3, [0, 1, 0, 1])


def test_another_process_on_the_same_card_is_reported(cards, monkeypatch, suite):
    def warnings_on(name):
        measured = Measurements()
        with watching_neighbours(select_device(name), measured.add):
            pass
        return measured.warnings

    driver_says(monkeypatch, suite, "GPU-pretend-0", "GPU-pretend-1", "GPU-pretend-1")
    assert warnings_on("cuda:0") == []
    assert "1 other process" in warnings_on("cuda:1")[0]


def test_init_accelerator_as_the_first_call(cards, monkeypatch):
    torch.empty(MIB, device="cuda")
    monkeypatch.setattr(torch.cuda, "_initialized", False)
    utils.init_accelerator()
    assert [card.peak for card in cards] == [card.allocated for card in cards]


def test_an_estimate_counts_only_the_cards_in_use(cards, monkeypatch):
    given, device = [], select_device("cuda")

    def tracker(gpu_ids, **_):
        given.append(gpu_ids)
        return Mock(stop_task=lambda: None)

    monkeypatch.setattr("codecarbon.OfflineEmissionsTracker", tracker)
    meter = meters.open_meter("estimate", device)
    device.narrow_to({torch.device("cuda:1")})
    with meter.window():
        assert given == [["GPU-pretend-1"]]


@pytest.mark.parametrize(
    ("major", "named", "chosen"),
    [(8, True, torch.bfloat16), (7, True, torch.float16), (8, False, torch.bfloat16)],
)
def test_the_automatic_dtype(experiment, cards, suite, major, named, chosen):
    half = save_small_model(suite / "half", num_hidden_layers=1)
    model = hf.AutoModelForCausalLM.from_pretrained(half, dtype="bfloat16")
    model.save_pretrained(half)
    if not named:
        model.config.dtype = None
        model.config.save_pretrained(half)
    cards[0].major = major
    with set_up(load_one(experiment(model=half, arms=["control"])), ignore) as bench:
        assert bench.workload.model.dtype == chosen


@pytest.fixture
def large(experiment, suite):
    """An experiment whose merge rewrites nearly all of a model of 8 MiB."""
    shape = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 2}
    model, adapter = save_small_model(suite / "m", **shape), LORA | {"target_modules": "all-linear"}
    brief = {"prompts": {"a": ["Hi"]}, "max_new_tokens": 2, "device": "cuda:0"}
    return lambda **settings: experiment(adapter, model=model, **brief, **settings)


def test_an_arm_that_does_not_fit_is_skipped(large, leave_free):
    leave_free(12 * MIB)
    info = run_here(large()).generation_info
    assert "does not fit in memory" in info.arms["merged"].skipped
    assert info.arms["adapter"].overhead_pct is not None


@pytest.mark.parametrize("settings", [{}, {"use_4bit": True}])
def test_a_base_that_does_not_fit_is_called_that(large, leave_free, settings):
    leave_free(2 * MIB)
    with pytest.raises((MemoryError, RuntimeError)) as raised:
        run_here(large(**settings))
    assert failure_of(raised.value).cause.startswith("out of memory")
