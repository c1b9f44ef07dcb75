"""Starts `vllm serve`, and decides how many of them this machine can hold at once."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from adapterbench.engines.servers.openai import Endpoint
from adapterbench.engines.servers.process import LOOPBACK, Program, Started, started
from adapterbench.engines.vllm import flags
from adapterbench.engines.vllm.flags import Flags
from adapterbench.errors import ServerError
from adapterbench.experiment.experiment import Experiment
from adapterbench.files import MIB
from adapterbench.schema.events import Note, Progress, Report
from adapterbench.schema.sections import Hardware
from adapterbench.worker.devices import Device
from adapterbench.worker.host import output_of

VLLM = Program(
    name="vllm",
    how_to_install="`pip install vllm`, in an environment of its own",
    key_variable="VLLM_API_KEY",
    # The first exception is the cause. The later ones only say that the engine did not start.
    error_pattern=r"(?:^|\) |\] |: )([\w.]*(?:Error|Exception|error): .*)",
    environment={
        # Left to itself, it reports its use to its makers, and probes for a route to the internet.
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": LOOPBACK,
        # Without these, an idle server spins on the cores of the one whose turn it is.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "OMP_WAIT_POLICY": "PASSIVE",
    },
)
BASE_NAME = "base"
"""The name under which the run's servers list their model."""

_USABLE_SHARE_OF_A_CARD = 0.9
# Beside its weights, a server needs about this much for its runtime, activations and cache.
_BYTES_BESIDE_THE_WEIGHTS = 3 * 2**30
# On a CPU, vLLM would otherwise take most of the RAM for its cache.
_CACHE_GIB_ON_A_CPU = "1"


class Vllm:
    """The user's vLLM, on the device that the settings name."""

    def __init__(self, experiment: Experiment, report: Report) -> None:
        self._experiment = experiment
        self._report = report
        self.program = VLLM.find(experiment.server.vllm)
        self.own_flags = flags.users_flags(experiment.server.vllm_words())
        wanted = experiment.settings.device
        self._card = None if wanted == "cpu" else _card(wanted)
        self.on_gpu = self._card is not None
        if wanted not in ("auto", "cpu") and not self.on_gpu:
            raise experiment.error("device", f"this machine has no {wanted}. Use auto or cpu.")

    def describe(self) -> Hardware:
        hardware = Device().describe()
        # vLLM chooses its own threads.
        hardware.num_threads = None
        if self._card:
            hardware.device = "cuda"
            hardware.accelerator_type = self._card.name
            hardware.num_accelerators = 1
            hardware.accelerator_memory_mb = self._card.total_mb
        return hardware

    def room_for(self, weight_bytes: int) -> int:
        """Returns how many servers with weights of this size fit at once, which is at least one."""
        free = MIB * self._card.free_mb if self._card else Device().free_bytes()
        needed = weight_bytes + _BYTES_BESIDE_THE_WEIGHTS
        return max(int(_USABLE_SHARE_OF_A_CARD * free // needed), 1)

    def sharing_with(self, servers: int) -> Flags:
        """Returns the flags that leave room for this many servers in all."""
        if not self._card:
            return {}
        free_share = self._card.free_mb / self._card.total_mb
        share = _USABLE_SHARE_OF_A_CARD * free_share / servers
        return {"--gpu-memory-utilization": [f"{share:.2f}"]}

    def choice_of_card(self) -> dict[str, str]:
        """Returns the variables that keep vLLM to the device which the settings name."""
        if not self._card:
            return {"CUDA_VISIBLE_DEVICES": ""}
        names_a_card = ":" in self._experiment.settings.device
        return {"CUDA_VISIBLE_DEVICES": self._card.uuid} if names_a_card else {}

    def _environment(self) -> dict[str, str]:
        cache = os.environ.get("VLLM_CPU_KVCACHE_SPACE", _CACHE_GIB_ON_A_CPU)
        return self.choice_of_card() | {"VLLM_CPU_KVCACHE_SPACE": cache}

    @contextmanager
    def serve(self, model: str, given: Flags, folder: Path) -> Iterator["VllmServer"]:
        """Starts a server in `folder`, with exactly the `given` flags."""
        self._report(Progress("start_server"))
        # The server gets a key of the run's own, in place of any that the user gave.
        used = {name: values for name, values in given.items() if name != "--api-key"}
        command = [self.program, "serve", model, "--served-model-name", BASE_NAME]
        timeout = self._experiment.settings.request_timeout_s
        with ExitStack() as stack, self._hiding_secrets():

            def start() -> Started:
                words = [*command, *flags.as_words(used)]
                running = started(VLLM, words, folder, timeout, self._environment())
                return stack.enter_context(running)

            try:
                server = start()
            except ServerError as error:
                is_unknown = f"unrecognized arguments: {flags.TARGETS}" in str(error)
                if not is_unknown or flags.TARGETS in self.own_flags:
                    raise
                del used[flags.TARGETS]
                self._report(Note(f"This vLLM lacks {flags.TARGETS}, so it wraps every layer."))
                server = start()
            with stack.pop_all():
                yield VllmServer(server, used)

    @contextmanager
    def _hiding_secrets(self) -> Iterator[None]:
        try:
            yield
        except ServerError as error:
            message = str(error)
            for secret in filter(None, flags.secrets_in(self.own_flags)):
                message = message.replace(secret, flags.HIDDEN)
            raise ServerError(message) from None


class VllmServer(Endpoint):
    def __init__(self, server: Started, used: Flags) -> None:
        super().__init__(server.client, BASE_NAME, server.last_words)
        self.pid = server.process.pid
        self.flags = used


class _Card(NamedTuple):
    uuid: str
    name: str
    total_mb: int
    free_mb: int


def _card(wanted: str) -> _Card | None:
    """Returns the card that vLLM will use. It asks the driver, since vLLM has its own torch."""
    kind, _, index = wanted.partition(":")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if kind not in ("auto", "cuda") or visible in ("", "-1"):
        return None
    place = int(index or 0)
    chosen = visible.split(",")[place : place + 1] if visible else [str(place)]
    columns = "--query-gpu=uuid,name,memory.total,memory.free"
    for card in chosen:
        line = output_of("nvidia-smi", f"--id={card}", columns, "--format=csv,noheader,nounits")
        if found := re.match(r"(\S+), (.+), (\d+), (\d+)", line):
            return _Card(found[1], found[2], total_mb=int(found[3]), free_mb=int(found[4]))
    return None
