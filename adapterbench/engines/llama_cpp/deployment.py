"""Starts llama-server with an experiment's arms and prompts."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from adapterbench.engines.llama_cpp.conversion import Conversion
from adapterbench.engines.llama_cpp.placement import ServerDevice, gpus_wanted
from adapterbench.engines.llama_cpp.server import LLAMA_SERVER, LlamaServer
from adapterbench.engines.servers.answers import questions_for
from adapterbench.engines.servers.interface import Adapter, Deployment
from adapterbench.engines.servers.passes import measure_in_server, servers_without_lora
from adapterbench.engines.servers.prompts import as_tokens, longest_request
from adapterbench.engines.transformers.tasks.pretrained import Checkpoint
from adapterbench.engines.transformers.tasks.prompting import Prompter
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.events import Note, Progress, Report
from adapterbench.schema.result import EngineInfo
from adapterbench.worker.devices import SHARE_FOR_WEIGHTS

# Requests at a rate get as many slots as llama-server has by default.
_SLOTS_AT_A_RATE = 4


def measure(experiment: Experiment, report: Report) -> None:
    with in_llama_cpp(experiment, report) as deployment:
        measure_in_server(experiment, deployment, report)


@contextmanager
def in_llama_cpp(experiment: Experiment, report: Report) -> Iterator[Deployment]:
    settings = experiment.settings
    program = LLAMA_SERVER.find(experiment.server.program)
    gpus = gpus_wanted(experiment, program)
    if names := sorted(name for name in os.environ if name.startswith("LLAMA_ARG_")):
        report(Note(f"llama-server obeys {', '.join(names)}, which the result does not record."))
    report(Progress("convert"))
    conversion = Conversion(experiment, report)
    files = conversion.adapter_files()
    base = conversion.base_file()
    loras = [file for file in files.values() if file]
    arms: dict[str, Adapter] = dict.fromkeys(files)
    # The server knows an adapter by its place in `loras`.
    arms_with_lora = [name for name, file in files.items() if file]
    arms |= {name: index for index, name in enumerate(arms_with_lora)}
    if settings.under_load and len(loras) == 1:
        # Copies of the one adapter make up the mixed load.
        loras *= settings.mixed_adapters
    most_clients = max(settings.concurrency or [1])
    slots_for_rates = _SLOTS_AT_A_RATE if settings.request_rate else 1
    slots = max(len(arms), most_clients, slots_for_rates)
    total_context = slots * longest_request(experiment, conversion.prompter)
    device = ServerDevice(experiment, program, gpus, base.stat().st_size)
    report(device.describe())
    options: dict[str, object] = {"parallel": slots, "ctx-size": total_context}
    report(Progress("start_server"))
    with device.serve(base, loras, options) as server:
        engine = EngineInfo(name="llama.cpp", version=server.properties.get("build_info"))
        parameters = server.client.ask("/v1/models")["data"][0]["meta"]["n_params"]
        report(conversion.describe(base, parameters).model_copy(update={"engine": engine}))
        prompter = conversion.prompter or Prompter(
            _ServerCheckpoint(experiment, server), sys.maxsize
        )
        slot_context = int(server.context)
        requests = as_tokens(experiment, prompter, slot_context, report)
        trained = {arm.name for arm in experiment.arms if arm.adapter and arm.adapter.trained}
        questions = questions_for(experiment, prompter, slot_context, report)
        yield Deployment(
            server=server,
            requests=requests,
            arms=arms,
            mixed=list(range(len(loras))),
            must_differ=trained,
            decode=prompter.decode,
            questions=questions,
            without_lora=partial(
                servers_without_lora,
                experiment,
                partial(device.serve, base, [], options),
                has_room=lambda running: (
                    base.stat().st_size <= SHARE_FOR_WEIGHTS * device.free_bytes()
                ),
                report=report,
            ),
            device=device,
        )


class _ServerCheckpoint(Checkpoint):
    """Stands in for a base's checkpoint and for its tokenizer, by asking the server."""

    def __init__(self, experiment: Experiment, server: LlamaServer) -> None:
        self.experiment = experiment
        self._server = server
        self._ask = server.client.ask
        self.chat_template = server.properties.get("chat_template")

    def load(self, auto_class: Any, **arguments: Any) -> Any:
        return self

    def __call__(self, text: str, add_special_tokens: bool) -> dict[str, list[int]]:
        return {"input_ids": self._server.tokenize(text, add_special_tokens)}

    def decode(self, ids: list[int]) -> str:
        return str(self._ask("/detokenize", {"tokens": ids})["content"])

    def apply_chat_template(self, messages: Any, tools: Any, **_: Any) -> str:
        body = {"messages": messages, "tools": tools} if tools else {"messages": messages}
        body["chat_template_kwargs"] = self.experiment.settings.chat_template_kwargs
        return str(self._ask("/apply-template", body)["prompt"])
