"""Sources of energy figures: hardware counters through zeus, and codecarbon's offline estimate."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch

from adapterbench.errors import InputError, first_line, missing_extra
from adapterbench.schema.generation import EnergySource
from adapterbench.stats.energy import JOULES_PER_KWH, Window
from adapterbench.worker.devices import Device, Gpus

JouleCounter = Callable[[], float]
"""Joules since some fixed time."""

ESTIMATE = 'Set energy to "estimate" for a rough figure.'
_RAPL_ACCESS = "Run as root, or make the energy_uj files in /sys/class/powercap readable."


class Meter:
    """The base class of energy meters. It reads no energy itself, and `lacking` can say why."""

    source: EnergySource | None = None

    def __init__(self, device: Device, clock: Callable[[], float] = time.perf_counter) -> None:
        self.clock = clock
        self._device = device
        self.main = "cpu" if device.kind == "cpu" else "gpu"
        """The component that does the work. A sum without it would mislead."""
        self.lacking: dict[str, str] = {}
        """Why a component cannot be read, with the remedy."""

    @contextmanager
    def window(self) -> Iterator[Window]:
        """Yields a window, which holds the seconds and joules of the body once that has ended."""
        window = Window()
        self._device.synchronize()
        with self._reading(window.joules):
            started = self.clock()
            yield window
            self._device.synchronize()
            window.seconds = self.clock() - started

    @contextmanager
    def _reading(self, joules: dict[str, float]) -> Iterator[None]:
        yield


class Counters(Meter):
    """A meter that reads hardware counters."""

    source = "measured"

    def __init__(
        self,
        device: Device,
        counters: Mapping[str, JouleCounter],
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        super().__init__(device, clock)
        self._counters = counters

    @contextmanager
    def _reading(self, joules: dict[str, float]) -> Iterator[None]:
        before = self._read()
        yield
        for name, now in self._read().items():
            if name in before:
                joules[name] = now - before[name]

    def _read(self) -> dict[str, float]:
        readings = {}
        for name, counter in self._counters.items():
            try:
                readings[name] = float(counter())
            except Exception as error:
                self.lacking[name] = _unreadable(name, error)
        return readings


class Estimator(Meter):
    """A meter that asks codecarbon for an estimate."""

    source = "estimated"

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._trackers: dict[tuple[str, ...], Any] = {}

    @contextmanager
    def _reading(self, joules: dict[str, float]) -> Iterator[None]:
        # Which cards are in use is known only once the model has loaded.
        uuids = tuple(self._device.uuids())
        if uuids not in self._trackers:
            self._trackers[uuids] = _tracker_of(uuids)
        self._trackers[uuids].start_task()
        try:
            yield
        finally:
            found = self._trackers[uuids].stop_task()
        for name in dict.fromkeys(["cpu", "ram", self.main]):
            joules[name] = getattr(found, f"{name}_energy", 0.0) * JOULES_PER_KWH


def _tracker_of(uuids: Sequence[str]) -> Any:
    from codecarbon import OfflineEmissionsTracker

    # Its config files, one of which lies in the working directory, can name servers to call.
    with patch("codecarbon.emissions_tracker.get_hierarchical_config", dict):
        return OfflineEmissionsTracker(
            # It wants a country for its emissions, which are not used here.
            country_iso_code="FRA",
            output_methods=[],
            tracking_mode="process",
            force_mode_cpu_load=True,
            gpu_ids=[f"GPU-{uuid}" for uuid in uuids] or None,
            allow_multiple_runs=True,
            log_level="error",
        )


def open_meter(mode: str, device: Device) -> Meter:
    if mode == "off":
        return Meter(device)
    if not find_spec("zeus" if mode == "measure" else "codecarbon"):
        raise InputError(missing_extra(f'energy: "{mode}"', "energy"))
    if mode == "estimate":
        return Estimator(device)
    counters: dict[str, JouleCounter] = {}
    meter = Counters(device, counters)
    for component, find in (("cpu", _host_counters), ("gpu", _gpu_counters)):
        try:
            counters.update(find(device))
        except Exception as error:
            meter.lacking[component] = _unreadable(component, error)
    return meter


def _host_counters(device: Device) -> dict[str, JouleCounter]:
    from zeus.device import get_cpus
    from zeus.device.soc import get_soc
    from zeus.device.soc.apple import apple_silicon_is_available

    if apple_silicon_is_available():
        chip = get_soc()
        fields = {"cpu": "cpu_total_mj", "dram": "dram_mj"}
        if device.kind == "mps":
            fields["gpu"] = "gpu_mj"
        return {name: partial(_joules, [chip], field) for name, field in fields.items()}
    packages = list(get_cpus().cpus)
    counters: dict[str, JouleCounter] = {"cpu": partial(_joules, packages, "cpu_mj")}
    if all(package.supports_get_dram_energy_consumption() for package in packages):
        counters["dram"] = partial(_joules, packages, "dram_mj")
    return counters


def _gpu_counters(device: Device) -> dict[str, JouleCounter]:
    if not isinstance(device, Gpus):
        return {}
    if device.kind != "cuda":
        raise LookupError(f"zeus has none for {device.kind}")
    card = cache(_card)
    # Every card is opened now, so that one which cannot be opened fails here.
    for index, uuid in zip(device.indices, device.uuids(), strict=True):
        card(index, uuid)
    # Which cards are in use is known only once the model has loaded.
    return {"gpu": lambda: _joules(list(map(card, device.indices, device.uuids())), field=None)}


def _card(index: int, uuid: str) -> Any:
    if torch.version.hip:
        from zeus.device import get_gpus

        return get_gpus().gpus[index]
    import pynvml
    from zeus.device.gpu.nvidia import NVIDIAGPU

    pynvml.nvmlInit()
    # torch and NVML number the GPUs differently.
    return NVIDIAGPU(pynvml.nvmlDeviceGetIndex(pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")))


def _joules(parts: list[Any], field: str | None) -> float:
    """Returns the sum of the parts' counters, or of one field of each. zeus gives millijoules."""
    readings = (part.get_total_energy_consumption() for part in parts)
    return float(sum(getattr(reading, field) if field else reading for reading in readings) / 1000)


def _unreadable(component: str, error: Exception) -> str:
    """Returns a message that says why a component's counter cannot be read, and what to do."""
    denied = "Permission" in type(error).__name__ and component != "gpu"
    if denied:
        return f"The {component} counter may not be read by this user. {_RAPL_ACCESS}"
    if type(error).__name__ == "ZeusCPUInitError":
        return (
            "This machine shows no RAPL counter for the cpu, as is usual in a virtual one. Use "
            "bare metal, or mount /sys/class/powercap into the container."
        )
    return f"The {component} counter cannot be read ({first_line(error)}). Check its driver."
