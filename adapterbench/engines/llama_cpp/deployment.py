"""Starts llama-server with an experiment's arms and prompts."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from adapterbench.engines.llama_cpp.conversion import Conversion
from adapterbench.engines.llama_cpp.server import (
    Gpu,
    LlamaServer,
    find_program,
    gpus_of,
    llama_server,
)
from adapterbench.errors import ServerError
from adapterbench.experiment import Experiment
from adapterbench.files import MIB
from adapterbench.schema.messages import Note, Progress, Report
from adapterbench.schema.run import EngineInfo, Hardware
from adapterbench.worker.devices import open_device
from adapterbench.worker.servers.answers import questions_for
from adapterbench.worker.servers.interface import Adapter, Deployment
from adapterbench.worker.servers.passes import measure_in_server
from adapterbench.worker.servers.prompts import as_tokens, longest_request
from adapterbench.worker.workloads.pretrained import Checkpoint
from adapterbench.worker.workloads.prompting import Prompter

_ROOM_FOR_WEIGHTS = 0.8
# As many as llama-server takes by default.
_SLOTS_AT_A_RATE = 4


def measure(experiment: Experiment, report: Report) -> None:
    with in_llama_cpp(experiment, report) as deployment:
        measure_in_server(experiment, deployment, report)


@contextmanager
def in_llama_cpp(experiment: Experiment, report: Report) -> Iterator[Deployment]:
    settings, program = experiment.settings, find_program(experiment.server.program)
    gpus = gpus_wanted(experiment, program)
    if names := sorted(name for name in os.environ if name.startswith("LLAMA_ARG_")):
        report(Note(f"llama-server obeys {', '.join(names)}, which the result does not record."))
    report(Progress("convert"))
    conversion = Conversion(experiment, report)
    files, base = conversion.adapter_files(), conversion.base_file()
    loras = [file for file in files.values() if file]
    arms: dict[str, Adapter] = dict.fromkeys(files)
    arms |= {name: n for n, name in enumerate(name for name, file in files.items() if file)}
    if settings.under_load and len(loras) == 1:
        loras *= settings.mixed_adapters
    slots = max(
        len(arms), *settings.concurrency or [1], _SLOTS_AT_A_RATE if settings.request_rate else 1
    )
    context = slots * longest_request(experiment, conversion.prompter)
    hardware, options = placement(experiment, gpus, base.stat().st_size)
    report(hardware)
    options |= {"parallel": slots, "ctx-size": context}
    report(Progress("start_server"))
    timeout = settings.request_timeout_s
    with llama_server(program, base, loras, options, timeout) as server:
        engine = EngineInfo(name="llama.cpp", version=server.properties.get("build_info"))
        parameters = server.client.ask("/v1/models")["data"][0]["meta"]["n_params"]
        report(conversion.describe(base, parameters).model_copy(update={"engine": engine}))
        prompter = conversion.prompter or Prompter(_InServer(experiment, server), sys.maxsize)
        room = server.properties["default_generation_settings"]["n_ctx"]
        requests = as_tokens(experiment, prompter, room, report)
        trained = {arm.name for arm in experiment.arms if arm.adapter and arm.adapter.trained}
        questions = questions_for(experiment, prompter, room, report)
        mixed: list[Adapter] = [*range(len(loras))]
        others = partial(_without_lora, experiment, program, base, options, report)
        yield Deployment(server, requests, arms, mixed, trained, prompter.decode, questions, others)


@contextmanager
def _without_lora(
    experiment: Experiment, program: str, base: Path, options: dict[str, object], report: Report
) -> Iterator[list[LlamaServer]]:
    """Two more servers, or as many as there is room for."""
    servers: list[LlamaServer] = []
    with ExitStack() as stack:
        while experiment.settings.lora_off and experiment.command == "run" and len(servers) < 2:
            report(Progress("start_server"))
            try:
                if base.stat().st_size > _ROOM_FOR_WEIGHTS * _free_bytes(program, options):
                    raise ServerError("there is no memory for another server.")
                timeout = experiment.settings.request_timeout_s
                servers.append(
                    stack.enter_context(llama_server(program, base, [], options, timeout))
                )
            except ServerError as error:
                lacks = "has no control" if servers else "could not be measured"
                report(Note(f"The cost of enabling LoRA {lacks}: {error}"))
                break
        yield servers


def _free_bytes(program: str, options: dict[str, object]) -> int:
    if (devices := str(options["device"]).split(",")) == ["none"]:
        return int(psutil.virtual_memory().available)
    return MIB * sum(gpu.free_mb for gpu in gpus_of(program) if gpu.id in devices)


def gpus_wanted(experiment: Experiment, program: str) -> list[Gpu]:
    """The freest comes first."""
    wanted = experiment.settings.device
    listed = [] if wanted == "cpu" else gpus_of(program)
    start = {"auto": "", "mps": "MTL"}.get(wanted, wanted.upper().replace(":", ""))
    gpus = [gpu for gpu in listed if gpu.id.upper().startswith(start)]
    if not gpus and wanted not in ("auto", "cpu"):
        raise experiment.error("device", f"this llama-server has no {wanted}. Use auto or cpu.")
    return sorted(gpus, key=lambda gpu: -gpu.free_mb)


def placement(
    experiment: Experiment, gpus: Sequence[Gpu], model_bytes: int
) -> tuple[Hardware, dict[str, object]]:
    """Left to itself, the server would use every card, and leave layers on the CPU in silence."""
    hardware = open_device("cpu", experiment.settings.num_threads).describe()
    options: dict[str, object] = {"threads": hardware.num_threads, "device": "none"}
    used: list[Gpu] = []
    for gpu in gpus:
        if not used or model_bytes > _ROOM_FOR_WEIGHTS * MIB * sum(each.free_mb for each in used):
            used.append(gpu)
    if used:
        hardware.device = used[0].id.rstrip("0123456789").lower()
        hardware.accelerator_type = ", ".join(sorted({gpu.name for gpu in used}))
        hardware.num_accelerators = len(used)
        options |= {"device": ",".join(gpu.id for gpu in used), "gpu-layers": "all", "fit": "off"}
    return hardware, options


class _InServer(Checkpoint):
    """Stands in for a base's files, and for its tokenizer too."""

    def __init__(self, experiment: Experiment, server: LlamaServer) -> None:
        self.experiment, self._server, self._ask = experiment, server, server.client.ask
        self.chat_template = server.properties.get("chat_template")

    def load(self, auto_class: Any, **arguments: Any) -> Any:
        return self

    def __call__(self, text: str, add_special_tokens: bool) -> dict[str, list[int]]:
        return {"input_ids": self._server.tokenize(text, add_special_tokens)}

    def decode(self, ids: list[int]) -> str:
        return str(self._ask("/detokenize", {"tokens": ids})["content"])

    def apply_chat_template(self, messages: Any, tools: Any, **_: Any) -> str:
        body = {"messages": messages, "tools": tools} if tools else {"messages": messages}
        return str(self._ask("/apply-template", body)["prompt"])
