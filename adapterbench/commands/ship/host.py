"""What `ship` needs of a server in which it measures forms. Such a server is a host."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from adapterbench.commands.ship.events import ShipOptions
from adapterbench.engines.servers.interface import Adapter, Server
from adapterbench.engines.transformers.arms.adapter import Adapted
from adapterbench.engines.transformers.tasks.text_generation import TextGeneration
from adapterbench.engines.verifying.probes import Probes
from adapterbench.experiment.arms import ArmSpec
from adapterbench.schema.events import Report
from adapterbench.worker.devices import Device


class Built(NamedTuple):
    """A form whose files are in its folder."""

    command: Sequence[str]
    """The words that serve it, after the program's name. `HERE` stands for its folder."""
    size_bytes: int
    """The size of all the weights that it loads."""
    precision: str
    needs: str | None = None
    """The base that it needs beside its own files, if it needs one."""


class Running(NamedTuple):
    server: Server
    adapter: Adapter
    pid: int
    command: Sequence[str] = ()
    """The words that serve it, where starting it has shown that they must differ from `Built`'s."""


class Host(ABC):
    engine: str
    program_name: str
    on_gpu = False
    device: Device | None = None
    """What watches for other work while its servers are timed, if anything can."""

    def __init__(self, workload: TextGeneration, report: Report) -> None:
        self.workload = workload
        self.report = report

    def folder_of(self, form: str) -> Path:
        return self.workload.experiment.options_as(ShipOptions).scratch / form

    @abstractmethod
    def build(self, form: ArmSpec, adapter: Adapted, probes: Probes) -> Built:
        """Writes the form's files into its folder. The base's weights stay as they are."""

    @abstractmethod
    def make_room(self, built: Mapping[str, Built]) -> bool:
        """Decides where the servers run, and returns whether they all fit in memory at once."""

    @abstractmethod
    def serve(self, form: str, built: Built) -> AbstractContextManager[Running]:
        """Starts a form's server, with no more context than the measuring needs."""

    def require_same_tokens(self, running: Running, probes: Probes) -> None:
        """Raises unless the server splits text as the tokenizer does, if it has one of its own."""
        return

    def free_on_the_card(self) -> int:
        """Returns the free bytes of the servers' card, or 0 if what they take says nothing."""
        return 0
