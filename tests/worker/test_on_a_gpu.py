"""What goes differently on a GPU. Each test fakes the part of the device that it is about."""

import functools
import logging
import os
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
import transformers as hf
from fake_gpus import driver_says, only, two_gpus
from support import ignore, run_here

import utils
from adapterbench import InputError
from adapterbench.engines.llama_cpp.deployment import gpus_wanted, placement
from adapterbench.engines.llama_cpp.server import LlamaServer
from adapterbench.experiment import load_one
from adapterbench.schema.messages import Timed
from adapterbench.worker.arms import transforms
from adapterbench.worker.arms.sharing import derive
from adapterbench.worker.arms.trainee import Trainee
from adapterbench.worker.devices import Device, open_device, select_device
from adapterbench.worker.main import failure_of
from adapterbench.worker.passes import meters
from adapterbench.worker.passes.bench import set_up
from adapterbench.worker.passes.timing import time_in_lockstep, time_once
from adapterbench.worker.workloads.pretrained import Checkpoint


@pytest.mark.parametrize("random_weights", [False, True])
@pytest.mark.parametrize("wanted", [False, True])
def test_hub_kernels_only_where_asked_for(experiment, monkeypatch, wanted, random_weights):
    asked = []
    monkeypatch.setattr(
        hf.PreTrainedModel,
        "set_use_kernels",
        lambda model, use, *_, **__: asked.append((use, os.environ["USE_HUB_KERNELS"])),
    )
    with set_up(load_one(experiment(use_kernels=wanted, random_weights=random_weights)), ignore):
        pass
    assert set(asked) == {(True, "YES")} if wanted else set(asked) <= {(False, "NO")}


def test_a_change_holds_one_copy_of_what_it_writes():
    model, size = (
        torch.nn.Sequential(*(torch.nn.Linear(256, 256, bias=False) for _ in range(4))),
        256**2 * 4,
    )

    def double_three(copy):
        for layer in copy[:3]:
            layer.weight.data.mul_(2)
        return copy

    with torch.profiler.profile(profile_memory=True) as profile:
        changed = derive(model, double_three)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert 3 * size <= allocated < 3.1 * size
    ratios = [float((a.weight / b.weight).nanmedian()) for a, b in zip(changed, model, strict=True)]
    assert ratios == [2, 2, 2, 1]


def test_an_arm_that_does_not_fit_is_skipped(experiment, monkeypatch):
    def merged(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setitem(transforms.TRANSFORMS, "merged", merged)
    info = run_here(experiment()).generation_info
    assert "does not fit in memory" in info.arms["merged"].skipped
    assert info.arms["adapter"].overhead_pct is not None


@pytest.mark.parametrize(("device", "warned"), [("auto", True), ("cpu", False)])
def test_a_card_that_torch_does_not_see(experiment, monkeypatch, suite, device, warned):
    only(monkeypatch, None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    driver_says(monkeypatch, suite, "GPU 0: Tesla T4 (UUID: GPU-1)")
    events = []
    with set_up(load_one(experiment(device=device)), events.append):
        assert ("the machine has a Tesla T4, but torch" in str(events)) is warned


def test_no_first_sight_of_a_shape_is_timed(experiment):
    now, planned = [0.0], set()

    def plan(module, inputs):
        now[0] += 1 if inputs[0].shape in planned else 100
        planned.add(inputs[0].shape)

    with set_up(load_one(experiment()), ignore) as bench:
        bench.device.kind = "cuda"
        for arm in bench.arms:
            arm.model.get_input_embeddings().register_forward_pre_hook(plan)
        bench = replace(bench, timer=replace(bench.timer, clock=lambda: now[0]))
        for request in bench.requests["long"]:
            generation = time_once(bench, request)[0]
            assert {generation.total(arm) for arm in generation.arms} == {4}


def test_the_base_itself_is_never_run(experiment, models):
    """On a GPU, bitsandbytes recasts the biases of a model that it runs."""
    with set_up(
        load_one(experiment(model=models / "vlm", task="image-text-to-text")), ignore
    ) as bench:
        ran = []
        bench.workload.model.lm_head.register_forward_hook(lambda module, *_: ran.append(module))
        bench.workload.evaluation_inputs(bench.requests)
    assert ran
    assert bench.workload.model.lm_head not in ran


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GB)"),
        torch.AcceleratorError("CUDA error: out of memory"),
        RuntimeError("CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
)
def test_out_of_memory_is_not_blamed_on_peft(experiment, monkeypatch, error):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(torch.nn.init, "kaiming_uniform_", fail)
    with pytest.raises(RuntimeError) as raised:
        run_here(experiment())
    assert failure_of(raised.value).cause.startswith("out of memory")


def test_out_of_memory_while_quantizing(experiment, monkeypatch):
    def fail(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr("bitsandbytes.functional.quantize_4bit", fail)
    with pytest.raises((MemoryError, RuntimeError)) as raised:
        run_here(experiment(use_4bit=True))
    assert failure_of(raised.value).cause.startswith("out of memory")


def test_init_accelerator_as_the_first_call(monkeypatch):
    state = two_gpus(monkeypatch, "cuda")
    utils.init_accelerator()
    assert state.peak == state.now


def test_an_estimate_counts_only_the_cards_in_use(monkeypatch):
    two_gpus(monkeypatch, "cuda")
    given, device = [], select_device("cuda")

    def tracker(gpu_ids, **_):
        given.append(gpu_ids)
        return Mock(stop_task=lambda: None)

    monkeypatch.setattr("codecarbon.OfflineEmissionsTracker", tracker)
    meter = meters.open_meter("estimate", device)
    device.narrow_to({torch.device("cuda:1")})
    with meter.window():
        assert given == [["GPU-id-1"]]


@pytest.mark.parametrize(
    ("major", "named", "chosen"),
    [(8, True, torch.bfloat16), (7, True, torch.float16), (8, False, torch.bfloat16)],
)
def test_the_automatic_dtype(experiment, monkeypatch, suite, tiny_model, major, named, chosen):
    hf.AutoModelForCausalLM.from_pretrained(tiny_model, dtype="bfloat16").save_pretrained("half")
    config = hf.AutoConfig.from_pretrained("half")
    if not named:
        config.dtype = None
        config.save_pretrained("half")
    checkpoint = Checkpoint(load_one(experiment(model=suite / "half")))
    with monkeypatch.context() as faked:
        two_gpus(faked, "cuda").major = major
        device = select_device("cuda:0")
        faked.setattr(torch.cuda, "is_available", lambda: False)
        assert checkpoint._dtype(hf.AutoModelForCausalLM, config, device) == chosen


def test_auto_takes_the_freest_card_and_more_only_if_needed(monkeypatch, suite):
    state = two_gpus(monkeypatch, "cuda")
    driver_says(monkeypatch, suite, "GPU-id-0, 1000", "GPU-id-1, 2000")
    device = open_device("auto", None)
    device.make_room(lambda: 1500)
    assert (device.placement(), set(state.asked)) == ({"device_map": {"": "cuda:1"}}, {1})
    device.make_room(lambda: 1700)
    assert device.placement()["max_memory"] == {1: 1600, 0: 800}


def test_eight_bits_log_nothing_while_timed(experiment, caplog, recwarn):
    with (
        caplog.at_level(logging.WARNING),
        set_up(load_one(experiment(use_8bit=True, arms=["adapter"])), ignore) as bench,
    ):
        time_once(bench, bench.requests["short"][0])
    assert "MatMul8bitLt" not in caplog.text + str([str(each.message) for each in recwarn])


def test_a_missing_triton_gets_advice(experiment, monkeypatch):
    from torch._inductor.exc import TritonMissing

    def compiled(*_, **__):
        raise TritonMissing(None)

    monkeypatch.setattr(torch, "compile", lambda function, **_: functools.wraps(function)(compiled))
    with pytest.raises(InputError, match=r"torch_compile: torch cannot compile here: .*triton"):
        run_here(experiment(torch_compile=True))


def test_what_cublas_keeps_is_billed_to_no_arm(experiment, monkeypatch):
    folder = experiment(arms=["control"], sequence_length=24, num_inference_runs=1)
    held, step = [0], Trainee.step

    def opening_a_workspace(*arguments):
        held[0] = 64 * 2**20
        return step(*arguments)

    monkeypatch.setattr(Trainee, "step", opening_a_workspace)
    for reading in ("usage", "peak"):
        monkeypatch.setattr(Device, reading, lambda device: (held[0], held[0]))
    arms = run_here(folder, "training").training.arms
    assert arms["adapter"].peak_memory_mb == arms["control"].peak_memory_mb < 10


@pytest.mark.parametrize(("cache", "compiles"), [("static", True), ("dynamic", False)])
def test_a_static_cache_is_timed_as_transformers_compiles_it(
    experiment, monkeypatch, cache, compiles
):
    asked = []

    def would_compile(model, arguments, config):
        asked.append((model, not config.disable_compile))
        return False

    monkeypatch.setattr(Device, "compiles_static_caches", True)
    monkeypatch.setattr(hf.GenerationMixin, "_valid_auto_compile_criteria", would_compile)
    events = []
    with set_up(load_one(experiment(cache_implementation=cache)), ignore) as bench:
        asked.clear()
        time_in_lockstep(bench, events.append)
    assert {allowed for _, allowed in asked} == {compiles}
    assert (len({model for model, _ in asked}) == len(bench.arms)) is compiles
    assert {e.generation.lockstep for e in events if isinstance(e, Timed)} == {not compiles}


@pytest.mark.parametrize(("gib", "cards"), [(4, "CUDA1"), (20, "CUDA1,CUDA0")])
def test_llama_cpp_gets_the_fewest_cards_and_all_layers(experiment, suite, gib, cards):
    program = suite / "llama-server"
    listed = "  CUDA0: Card (24000 MiB, 9000 MiB free)\n  CUDA1: Card (24000 MiB, 23000 MiB free)"
    program.write_text(f"#!/bin/sh\necho 'Available devices:\n{listed}'\n")
    program.chmod(0o755)
    loaded = load_one(experiment(engine="llama.cpp", device="auto"))
    hardware, options = placement(loaded, gpus_wanted(loaded, str(program)), gib * 2**30)
    assert [options[key] for key in ("device", "gpu-layers", "fit")] == [cards, "all", "off"]
    assert (hardware.device, hardware.num_accelerators) == ("cuda", cards.count("CUDA"))


@pytest.mark.parametrize("on_gpu", [False, True])
def test_llama_cpp_captures_no_graph_inside_a_turn(on_gpu):
    client = Mock(ask=lambda path: [])
    assert LlamaServer(client, 0, os.getpid(), on_gpu).takes_turns is not on_gpu
