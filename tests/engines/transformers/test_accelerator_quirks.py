"""What matters on an accelerator, and shows without one. tests/on_a_gpu has the rest."""

import functools
import logging
import os

import pytest
import torch
import transformers as hf
from fake_gpus import driver_says, only
from support import ignore, run_here

from adapterbench import InputError
from adapterbench.engines.transformers.arms.sharing import derive
from adapterbench.engines.transformers.passes.bench import set_up
from adapterbench.engines.transformers.passes.timing import time_once
from adapterbench.experiment.loading import load_one
from adapterbench.worker.main import failure_of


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


@pytest.mark.parametrize(("device", "warned"), [("auto", True), ("cpu", False)])
def test_a_card_that_torch_does_not_see(experiment, monkeypatch, suite, device, warned):
    only(monkeypatch, None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    driver_says(monkeypatch, suite, "GPU 0: Tesla T4 (UUID: GPU-1)")
    events = []
    with set_up(load_one(experiment(device=device)), events.append):
        assert ("the machine has a Tesla T4, but torch" in str(events)) is warned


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
