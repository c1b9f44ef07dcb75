"""Gets a server ready with an experiment's arms and prompts."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from adapterbench.experiment import Experiment
from adapterbench.experiment.servers import API_KEY
from adapterbench.schema.messages import Note, Progress, Report
from adapterbench.schema.run import Engine, Hardware, ModelFacts
from adapterbench.worker.devices import open_device
from adapterbench.worker.engines.client import Client
from adapterbench.worker.engines.endpoint import Endpoint
from adapterbench.worker.engines.interface import Requests
from adapterbench.worker.engines.llama_cpp import find_program, gpus_of, llama_server
from adapterbench.worker.engines.servers import Adapter, Server
from adapterbench.worker.passes.conversion import Conversion
from adapterbench.worker.workloads.completions import (
    as_text,
    as_tokens,
    longest_request,
    prompter_of,
)


@dataclass(frozen=True)
class Deployment:
    server: Server
    requests: Requests
    arms: dict[str, Adapter]
    mixed: list[Adapter]
    """Those that share the server under a mixed load."""
    must_differ: set[str]
    """The arms whose adapters are trained."""
    decode: Callable[[list[int]], str] | None = None
    """Turns tokens into text, where the server gives tokens."""


@contextmanager
def in_llama_cpp(experiment: Experiment, report: Report) -> Iterator[Deployment]:
    settings, program = experiment.settings, find_program(experiment.server.program)
    hardware, placement = _hardware(experiment, program)
    report(hardware)
    if names := sorted(name for name in os.environ if name.startswith("LLAMA_ARG_")):
        report(Note(f"llama-server obeys {', '.join(names)}, which the result does not record."))
    report(Progress("convert"))
    conversion = Conversion(experiment, report)
    files, base = conversion.adapter_files(), conversion.base_file()
    loras = [file for file in files.values() if file]
    arms: dict[str, Adapter] = dict.fromkeys(files)
    arms |= {name: n for n, name in enumerate(name for name, file in files.items() if file)}
    if settings.concurrency and len(loras) == 1:
        loras *= settings.mixed_adapters
    slots = max(len(arms), *settings.concurrency or [1])
    context = slots * longest_request(experiment, conversion.prompter)
    options = {"parallel": slots, "ctx-size": context, "threads": hardware.num_threads}
    report(Progress("start_server"))
    timeout = settings.request_timeout_s
    with llama_server(program, base, loras, options | placement, timeout) as server:
        engine = Engine(name="llama.cpp", version=server.properties.get("build_info"))
        parameters = server.client.ask("/v1/models")["data"][0]["meta"]["n_params"]
        report(conversion.describe(base, parameters).model_copy(update={"engine": engine}))
        prompter = conversion.prompter or prompter_of(experiment, server)
        room = server.properties["default_generation_settings"]["n_ctx"]
        requests = as_tokens(experiment, prompter, room, report)
        trained = {arm.name for arm in experiment.arms if arm.adapter and arm.adapter.trained}
        yield Deployment(server, requests, arms, [*range(len(loras))], trained, prompter.decode)


@contextmanager
def at_endpoint(experiment: Experiment, report: Report) -> Iterator[Deployment]:
    given, key = experiment.server, os.environ.get(API_KEY, "").strip()
    if not (given.url and given.base_name):
        raise experiment.error("engine", "only --endpoint URL can name a server, for a plain run.")
    url = given.url.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    with closing(
        Client(url.removesuffix("/v1"), key, experiment.settings.request_timeout_s)
    ) as client:
        server = Endpoint(client, given.base_name)
        where = f"{server.engine.name} at {client.address}"
        report(Hardware(device="endpoint", accelerator_type=where))
        report(ModelFacts(model_id=given.base_name, engine=server.engine))
        adapters = [server.adapter_named(name) for name in dict.fromkeys(given.adapter_names)]
        report(
            Note(
                f"The adapter is the server's {given.adapter_names[0]}; the folder gives only "
                "prompts and settings. This server's base already pays for LoRA being enabled, so "
                "the overhead leaves that cost out."
            )
        )
        if len(adapters) > 1 and not experiment.settings.concurrency:
            report(Note("The further adapters serve only in a mixed load. Set concurrency."))
        specs = (arm for arm in experiment.arms if not arm.skipped)
        arms = {arm.name: adapters[0] if arm.adapter else None for arm in specs}
        trained = {name for name, adapter in arms.items() if adapter is not None}
        yield Deployment(server, as_text(experiment, report), arms, adapters, trained)


def _hardware(experiment: Experiment, program: str) -> tuple[Hardware, dict[str, object]]:
    """Also the options that put the model there."""
    wanted = experiment.settings.device
    hardware = open_device("cpu", experiment.settings.num_threads).describe()
    listed = {} if wanted == "cpu" else gpus_of(program)
    start = {"auto": "", "mps": "MTL"}.get(wanted, wanted.upper().replace(":", ""))
    if gpus := {key: name for key, name in listed.items() if key.upper().startswith(start)}:
        hardware.device = next(iter(gpus)).rstrip("0123456789").lower()
        hardware.accelerator_type = ", ".join(sorted(set(gpus.values())))
        hardware.num_accelerators = len(gpus)
    elif wanted not in ("auto", "cpu"):
        raise experiment.error("device", f"this llama-server has no {wanted}. Use auto or cpu.")
    return hardware, {"device": ",".join(gpus) or "none"}
