"""Gives a CPU build of torch a "cuda" device, in every Python process under launch.py.

device.cpp is the device. This file fills in what a CUDA build has beneath `torch.cuda`, so that
torch's own Python code runs on top of it.
"""

import ctypes
import os
import sys
from importlib.machinery import PathFinder
from types import ModuleType, SimpleNamespace

CARDS = int(os.environ.get("PRETEND_CARDS", 1))


class Card(ctypes.Structure):
    """The state of one card. A test gets it from `torch.cuda.pretend_card`, and may change it."""

    _fields_ = (
        ("allocated", ctypes.c_int64),
        ("peak", ctypes.c_int64),
        ("reserved", ctypes.c_int64),
        ("peak_reserved", ctypes.c_int64),
        ("capacity", ctypes.c_int64),
        ("taken_by_others", ctypes.c_int64),
        ("has_context", ctypes.c_int64),
        ("major", ctypes.c_int64),
        ("kernel_seconds", ctypes.c_double),
    )


class AroundTorch:
    """An import hook that loads the device just before torch. Other processes stay as they are."""

    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        spec = PathFinder.find_spec(name, path)
        import_torch = spec.loader.exec_module

        def exec_module(torch):
            library = ctypes.CDLL(os.environ["PRETEND_CUDA_LIBRARY"])
            import_torch(torch)
            install(torch, library)
            work_around_the_cpu_build(torch)

        spec.loader.exec_module = exec_module
        return spec


def install(torch, library):
    library.pretend_card.restype = ctypes.POINTER(Card)
    library.pretend_in_bad_fork.restype = ctypes.c_bool
    cuda = torch.cuda

    def card_at(index):
        return library.pretend_card(index).contents

    def native(name):
        """Wraps a function of the library, since dynamo needs a hash and ctypes gives none."""
        return lambda *args: getattr(library, f"pretend_{name}")(*args)

    def start():
        library.pretend_start()
        cuda.default_generators = tuple(torch.Generator(f"cuda:{i}") for i in range(CARDS))

    def set_device(index):
        cuda._lazy_init()
        library.pretend_exchange(index)
        card_at(index).has_context = True

    def empty_cache():
        for card in map(card_at, range(CARDS)):
            card.reserved = card.allocated

    def reset_peak(index):
        if not cuda.is_initialized():
            raise RuntimeError("Invalid device argument")
        card = card_at(index)
        card.peak, card.peak_reserved = card.allocated, card.reserved

    def memory_stats(index):
        card = card_at(index)
        return {
            "allocated_bytes": {"all": {"current": card.allocated, "peak": card.peak}},
            "reserved_bytes": {"all": {"current": card.reserved, "peak": card.peak_reserved}},
        }

    def free_and_total(index):
        cuda._lazy_init()
        card = card_at(index)
        card.has_context = True
        return card.capacity - card.taken_by_others - card.reserved, card.capacity

    def properties(index):
        return SimpleNamespace(
            name="Pretend card",
            uuid=f"pretend-{index}",
            total_memory=card_at(index).capacity,
            major=card_at(index).major,
            minor=0,
            multi_processor_count=1,
        )

    class Event(torch.Event):
        def __new__(cls, enable_timing=False, **_):
            return torch.Event("cuda", enable_timing=enable_timing)

    vars(torch._C).update(
        _cuda_init=start,
        _cuda_getDeviceCount=lambda: CARDS,
        _cuda_getDevice=native("current"),
        _cuda_setDevice=set_device,
        _cuda_synchronize=native("synchronize"),
        _cuda_emptyCache=empty_cache,
        _cuda_memoryStats=memory_stats,
        _cuda_resetPeakMemoryStats=reset_peak,
        _cuda_getCurrentRawStream=lambda index: 0,
    )
    vars(cuda).update(
        _cudart=SimpleNamespace(cudaMemGetInfo=free_and_total),
        _is_in_bad_fork=native("in_bad_fork"),
        _exchange_device=native("exchange"),
        _maybe_exchange_device=native("exchange"),
        _get_device_properties=properties,
        Event=Event,
        current_stream=torch.accelerator.current_stream,
        pretend_card=card_at,
    )
    cuda.graphs._cuda_isCurrentStreamCapturing = lambda: False


def work_around_the_cpu_build(torch):
    def new_storage(cls, *args, device=None, **kwargs):
        if device is None:
            return torch._C.StorageBase.__new__(cls, *args, **kwargs)
        if torch.device(device).type != "cuda":
            return torch._C.StorageBase.__new__(cls, *args, device=device, **kwargs)
        with torch.utils._python_dispatch._disable_current_modes():
            return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()

    torch.UntypedStorage.__new__ = new_storage

    # Asked for CUDA's times, this build's profiler fails in every operator, at 0.1 s a time.
    begin_profile = torch.autograd.profiler.profile.__init__

    def begin_without_the_device(self, *args, **kwargs):
        begin_profile(self, *args, **kwargs | {"use_device": None})

    torch.autograd.profiler.profile.__init__ = begin_without_the_device

    # bitsandbytes then uses the kernels that it has in plain torch for any device.
    sys.modules["bitsandbytes.backends.cuda.ops"] = ModuleType("ops")


sys.meta_path.insert(0, AroundTorch())
