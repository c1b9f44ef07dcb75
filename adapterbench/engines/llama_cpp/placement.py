"""Where a run's llama-servers go: the CPU, or the fewest cards that hold their weights."""

import re
import subprocess
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from adapterbench.engines.llama_cpp.server import LlamaServer, llama_server
from adapterbench.errors import ServerError
from adapterbench.experiment.experiment import Experiment
from adapterbench.files import MIB
from adapterbench.schema.sections import Hardware
from adapterbench.worker.devices import SHARE_FOR_WEIGHTS, Device, open_device, processes_by_card


class Gpu(NamedTuple):
    id: str
    """The id that llama.cpp gives the card, such as CUDA0."""
    name: str
    free_mb: int


def gpus_of(program: str) -> list[Gpu]:
    """Returns the cards that this llama-server can use."""
    done = subprocess.run([program, "--list-devices"], capture_output=True, text=True, timeout=60)
    if done.returncode:
        raise ServerError(f"llama-server cannot list its devices: {done.stderr.strip()[-300:]}")
    listed = re.findall(r"^\s+([A-Za-z]+\d+): (.+?) \(.*?(\d+) MiB free", done.stdout, re.MULTILINE)
    return [Gpu(key, name, int(free)) for key, name, free in listed]


def gpus_wanted(experiment: Experiment, program: str) -> list[Gpu]:
    """Returns the cards that the `device` setting allows, the freest first."""
    wanted = experiment.settings.device
    listed = [] if wanted == "cpu" else gpus_of(program)
    kind, _, index = wanted.partition(":")
    backend = {"auto": r"\D+", "mps": "MTL"}.get(kind, kind)
    pattern = backend + (index or r"\d+")
    gpus = [gpu for gpu in listed if re.fullmatch(pattern, gpu.id, re.IGNORECASE)]
    if not gpus and wanted not in ("auto", "cpu"):
        raise experiment.error("device", f"this llama-server has no {wanted}. Use auto or cpu.")
    return sorted(gpus, key=lambda gpu: -gpu.free_mb)


class ServerDevice(Device):
    """The CPU or the cards on which all servers that are timed against each other run.

    Left to itself, a server would use every card, and leave layers on the CPU in silence.
    `torch_cards` has the UUIDs of the cards that this process itself has opened.
    """

    def __init__(
        self,
        experiment: Experiment,
        program: str,
        gpus: Sequence[Gpu],
        weight_bytes: int,
        torch_cards: Iterable[str] = (),
    ) -> None:
        self._settings = experiment.settings
        self._program = program
        self._host = open_device("cpu", self._settings.num_threads).describe()
        self.gpus = _fewest_for(weight_bytes, gpus)
        self._torch_cards = Counter(torch_cards)
        self._servers_by_card = Counter[str]()

    @contextmanager
    def serve(
        self, base: Path, loras: Sequence[Path], options: Mapping[str, object]
    ) -> Iterator[LlamaServer]:
        before = self._processes_by_card()
        timeout = self._settings.request_timeout_s
        all_options = {**self.options(), **options}
        with llama_server(self._program, base, loras, all_options, timeout) as server:
            # Card numbers and process ids differ between programs, so the server's cards are
            # taken to be those that gained a process.
            its_cards = self._processes_by_card() - before
            self._servers_by_card += its_cards
            try:
                yield server
            finally:
                self._servers_by_card -= its_cards

    def options(self) -> dict[str, object]:
        """Returns the options of llama-server that put it here."""
        options: dict[str, object] = {"threads": self._host.num_threads, "device": "none"}
        if self.gpus:
            cards = ",".join(gpu.id for gpu in self.gpus)
            options |= {"device": cards, "gpu-layers": "all", "fit": "off"}
        return options

    def describe(self) -> Hardware:
        hardware = self._host.model_copy()
        if self.gpus:
            hardware.device = self.gpus[0].id.rstrip("0123456789").lower()
            hardware.accelerator_type = ", ".join(sorted({gpu.name for gpu in self.gpus}))
            hardware.num_accelerators = len(self.gpus)
        return hardware

    def free_bytes(self) -> int:
        if not self.gpus:
            return super().free_bytes()
        ours = {gpu.id for gpu in self.gpus}
        return MIB * sum(gpu.free_mb for gpu in gpus_of(self._program) if gpu.id in ours)

    def other_processes(self) -> int:
        others = self._processes_by_card() - self._servers_by_card - self._torch_cards
        return sum(others[card] for card in self._servers_by_card)

    def _processes_by_card(self) -> Counter[str]:
        return processes_by_card() if self.gpus else Counter()


def _fewest_for(weight_bytes: int, gpus: Sequence[Gpu]) -> list[Gpu]:
    """Returns as many of the first cards as the weights need, or all if they do not fit."""
    used: list[Gpu] = []
    for gpu in gpus:
        used.append(gpu)
        if weight_bytes <= SHARE_FOR_WEIGHTS * MIB * sum(each.free_mb for each in used):
            break
    return used
