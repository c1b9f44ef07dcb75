"""All that differs between CPU, CUDA (and ROCm), XPU and MPS."""

import os
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import psutil
import torch

from adapterbench.files import MIB
from adapterbench.schema.sections import Hardware
from adapterbench.worker.host import cpu_model, cpu_quota, output_of, usable_cores
from adapterbench.worker.process import is_worker

Usage = tuple[int, int]
"""Bytes allocated and reserved."""

_AMPERE = 8  # The major version of its compute capability.
# The rest of each card is left for activations, caches and the merged arm's weights.
SHARE_FOR_WEIGHTS = 0.8


class Device:
    """The CPU. An accelerator inherits from it, and overrides only what differs."""

    kind = "cpu"
    has_values = True
    """Whether its tensors hold data, and not only shapes."""
    compiles_static_caches = False
    """Whether transformers compiles the decode step here, once its cache is static."""

    def synchronize(self) -> None:
        """Waits for queued work, so that it is billed to the arm that queued it."""

    def stamp(self, clock: Callable[[], float]) -> Any:
        """Returns a timestamp for the moment at which the work queued so far is done."""
        self.synchronize()
        return clock()

    def between(self, start: Any, end: Any) -> float:
        """Returns the seconds from one stamp to another. Synchronize first."""
        return float(end - start)

    def usage(self) -> Usage | None:
        return None

    def peak(self) -> Usage | None:
        """Returns the high-water mark since `reset_peak`, or None if the device keeps none."""
        return None

    def reset_peak(self) -> None:
        """Resets the high-water mark, and hands cached memory back."""

    def placement(self) -> dict[str, Any]:
        """Returns the arguments of `from_pretrained` that put a model on this device."""
        return {"device_map": {"": self.kind}}

    def first(self) -> str:
        """Returns the name of the device for a model that is not spread over several."""
        return self.kind

    def make_current(self) -> None:
        """Makes this the default card, so that a library that names none does not open card 0."""

    def free_bytes(self) -> int:
        return psutil.virtual_memory().available

    def make_room(self, model_bytes: Callable[[], int]) -> None:
        """Takes further cards into use, if the model needs them."""

    def is_before_ampere(self) -> bool:
        """Returns True for cards such as the T4 and V100, without bfloat16 and flash attention."""
        return False

    def native(self, dtype: torch.dtype) -> torch.dtype:
        """Returns `dtype`, or the nearest one that the hardware need not emulate."""
        return torch.float16 if dtype == torch.bfloat16 and self.is_before_ampere() else dtype

    def restart_peak(self) -> None:
        """Resets the high-water mark but keeps cached memory, for use in the middle of a run."""

    def uuids(self) -> list[str]:
        return []

    def narrow_to(self, used: set[torch.device]) -> None:
        """From now on, watches only the devices that the model landed on."""

    def other_processes(self) -> int:
        """Returns the number of other processes that compute on the cards in use."""
        return 0

    def describe(self) -> Hardware:
        return Hardware(
            num_accelerators=0,
            accelerator_type=self.kind,
            pytorch_version=str(torch.__version__),
            device=self.kind,
            cpu_model=cpu_model(),
            cpu_count=usable_cores(),
            cpu_quota=cpu_quota(),
            num_threads=torch.get_num_threads(),
            ram_mb=round(psutil.virtual_memory().total / MIB),
        )


class Gpus(Device):
    """One or more CUDA, ROCm or XPU devices, for which torch has the same calls."""

    compiles_static_caches = True

    def __init__(self, kind: str, indices: list[int]) -> None:
        self.kind = kind
        self.indices = indices
        self._api = getattr(torch, kind)
        self._spare: list[int] = []

    def keep_freest(self) -> None:
        """Uses only the card with the most free memory, and keeps the others as spares.

        It asks nvidia-smi, since torch would create a context, and so take memory, on each card.
        """
        query = ("nvidia-smi", "--query-gpu=uuid,memory.free", "--format=csv,noheader,nounits")
        free = dict(re.findall(r"GPU-(\S+), (\d+)", output_of(*query)))
        free_by_index = {
            index: int(free.get(uuid, 0))
            for index, uuid in zip(self.indices, self.uuids(), strict=True)
        }
        freest, *others = sorted(self.indices, key=lambda index: -free_by_index[index])
        self.indices = [freest]
        self._spare = others

    def make_current(self) -> None:
        self._api.set_device(self.indices[0])

    def free_bytes(self) -> int:
        allocated, reserved = self.usage()
        return reserved - allocated + sum(self._api.mem_get_info(i)[0] for i in self.indices)

    def make_room(self, model_bytes: Callable[[], int]) -> None:
        size = model_bytes() if self._spare else 0
        while self._spare and size > sum(self._room().values()):
            self.indices.append(self._spare.pop(0))

    def is_before_ampere(self) -> bool:
        cards = map(self._api.get_device_properties, self.indices)
        nvidia = self.kind == "cuda" and not torch.version.hip
        return nvidia and any(card.major < _AMPERE for card in cards)

    def synchronize(self) -> None:
        for index in self.indices:
            self._api.synchronize(index)

    def stamp(self, clock: Callable[[], float]) -> Any:
        if len(self.indices) > 1:
            return super().stamp(clock)
        # An event lets the host run ahead of the device, as it does when nobody is watching.
        event = self._api.Event(enable_timing=True)
        event.record(self._api.current_stream(self.indices[0]))
        return event

    def between(self, start: Any, end: Any) -> float:
        if len(self.indices) > 1:
            return super().between(start, end)
        return float(start.elapsed_time(end) / 1000)

    def usage(self) -> Usage:
        return self._sum("memory_allocated"), self._sum("memory_reserved")

    def peak(self) -> Usage:
        return self._sum("max_memory_allocated"), self._sum("max_memory_reserved")

    def reset_peak(self) -> None:
        self._api.init()
        self._api.empty_cache()
        self.restart_peak()

    def restart_peak(self) -> None:
        for index in self.indices:
            self._api.reset_peak_memory_stats(index)

    def first(self) -> str:
        return f"{self.kind}:{self.indices[0]}"

    def uuids(self) -> list[str]:
        return [str(self._api.get_device_properties(index).uuid) for index in self.indices]

    def placement(self) -> dict[str, Any]:
        if len(self.indices) == 1:
            return {"device_map": {"": self.first()}}
        return {"device_map": "sequential", "max_memory": self._room()}

    def _room(self) -> dict[int, int]:
        """Returns the bytes that the base's weights may take on each card."""
        return {
            index: int(SHARE_FOR_WEIGHTS * self._api.mem_get_info(index)[0])
            for index in self.indices
        }

    def narrow_to(self, used: set[torch.device]) -> None:
        if indices := sorted(device.index for device in used if device.type == self.kind):
            self.indices = indices

    def other_processes(self) -> int:
        if self.kind != "cuda":
            return 0
        # Indices and process ids differ inside a container, so match by UUID and count.
        processes = processes_by_card()
        return sum(max(processes[uuid] - 1, 0) for uuid in self.uuids())

    def describe(self) -> Hardware:
        cards = [self._api.get_device_properties(index) for index in self.indices]
        hardware = super().describe()
        hardware.num_accelerators = len(cards)
        hardware.accelerator_type = ", ".join(sorted({card.name for card in cards}))
        hardware.accelerator_memory_mb = round(sum(card.total_memory for card in cards) / MIB)
        hardware.cuda_version = torch.version.cuda if self.kind == "cuda" else None
        return hardware

    def _sum(self, reading: str) -> int:
        return sum(getattr(self._api, reading)(index) for index in self.indices)


class Mps(Device):
    kind = "mps"
    compiles_static_caches = True

    def synchronize(self) -> None:
        torch.mps.synchronize()

    def usage(self) -> Usage:
        return torch.mps.current_allocated_memory(), torch.mps.driver_allocated_memory()

    def reset_peak(self) -> None:
        torch.mps.empty_cache()

    def describe(self) -> Hardware:
        return super().describe().model_copy(update={"num_accelerators": 1})


class Meta(Device):
    """A device whose tensors have only shapes, so that a model of any size is built at once."""

    kind = "meta"
    has_values = False


def select_device(name: str) -> Device:
    """Returns the named device, or raises a LookupError that says which ones this machine has."""
    present = [kind for kind in ("cuda", "xpu", "mps") if getattr(torch, kind).is_available()]
    kind, _, index = name.partition(":")
    if kind == "auto":
        kind = present[0] if present else "cpu"
    if kind == "cpu":
        return Device()
    if kind not in present:
        raise LookupError(f"torch finds no {kind} device. Use {' or '.join([*present, 'cpu'])}.")
    if kind == "mps":
        return Mps()
    count = getattr(torch, kind).device_count()
    if index and int(index) >= count:
        raise LookupError(f"there is no {name}. The last one is {kind}:{count - 1}.")
    return Gpus(kind, [int(index)] if index else list(range(count)))


def open_device(name: str, num_threads: int | None) -> Device:
    """Sets torch's threads and returns the named device. Of several cards it takes the freest."""
    if num_threads:
        torch.set_num_threads(num_threads)
    elif is_worker() and (quota := cpu_quota()):
        # torch counts the machine's cores, and a container stops the threads that exceed its quota.
        torch.set_num_threads(min(torch.get_num_threads(), max(int(quota), 1)))
    device = select_device(name)
    if isinstance(device, Gpus) and len(device.indices) > 1:
        device.keep_freest()
    return device


def processes_by_card() -> Counter[str]:
    """Counts the processes that compute on each NVIDIA card, by the card's UUID."""
    listing = output_of("nvidia-smi", "--query-compute-apps=gpu_uuid", "--format=csv,noheader")
    return Counter(re.findall(r"GPU-(\S+)", listing))


def unseen_card() -> str | None:
    """Returns the name of a GPU that the driver lists, unless the user hid all GPUs from torch."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    listed = re.search(r"GPU \d+: ([^(\n]+)", output_of("nvidia-smi", "-L"))
    return listed[1].strip() if listed else None


def report_hardware(choice: tuple[str, int | None], report: Callable[[Hardware], None]) -> None:
    """A worker's job: describes the hardware for a parent, which does not import torch."""
    name, num_threads = choice
    report(open_device(name, num_threads).describe())
