"""Fakes of what the pretend CUDA device does not cover: XPUs, and NVIDIA's driver."""

import os
from types import SimpleNamespace

import torch


def only(monkeypatch, kind):
    for each in ("cuda", "xpu", "mps"):
        monkeypatch.setattr(getattr(torch, each), "is_available", lambda found=each == kind: found)


def two_xpus(monkeypatch):
    only(monkeypatch, "xpu")
    state = SimpleNamespace(now=[10, 20], peak=[99, 99], synchronized=[], ready=False)

    def reset_peak(index):
        assert state.ready, "Invalid device argument"
        state.peak[index] = state.now[index]

    calls = {
        "device_count": lambda: 2,
        "synchronize": state.synchronized.append,
        "empty_cache": lambda: None,
        "init": lambda: setattr(state, "ready", True),
        "memory_allocated": lambda i: state.now[i],
        "memory_reserved": lambda i: 2 * state.now[i],
        "max_memory_allocated": lambda i: state.peak[i],
        "max_memory_reserved": lambda i: 2 * state.peak[i],
        "reset_peak_memory_stats": reset_peak,
        "mem_get_info": lambda i: (1000 * (i + 1), 4000),
        "get_device_properties": lambda i: SimpleNamespace(
            name="Card", total_memory=2**30, uuid=f"id-{i}"
        ),
    }
    for name, call in calls.items():
        monkeypatch.setattr(torch.xpu, name, call)
    return state


def driver_says(monkeypatch, folder, *lines):
    (folder / "nvidia-smi").write_text(
        "#!/bin/sh\n" + "".join(f"echo '{line}'\n" for line in lines)
    )
    (folder / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
