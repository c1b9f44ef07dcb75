"""Checks a written folder as its user will use it: by the last code block of its own README."""

import pickle
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager, redirect_stdout
from functools import partial
from typing import Any

from torch import Tensor

from adapterbench.commands.ship.events import ADAPTER_NAME, LLAMA_CPP, Reload
from adapterbench.engines.llama_cpp.placement import ServerDevice, gpus_wanted
from adapterbench.engines.llama_cpp.server import LLAMA_SERVER, as_words
from adapterbench.engines.servers.openai import Endpoint
from adapterbench.engines.servers.process import started
from adapterbench.engines.servers.served import ServedModel
from adapterbench.engines.transformers.hub_kernels import (
    hub_kernels_in_transformers,
    refuse_hub_kernels_in_bitsandbytes,
)
from adapterbench.engines.transformers.passes.untimed import untimed
from adapterbench.engines.verifying.in_torch import ask_in_torch
from adapterbench.engines.verifying.probes import Probes
from adapterbench.engines.verifying.record import Record
from adapterbench.engines.verifying.responses import Probe, Responder
from adapterbench.engines.vllm.server import VLLM, Vllm
from adapterbench.errors import InputError
from adapterbench.schema.events import Report
from adapterbench.worker.process import is_worker


def check(order: Reload, report: Report) -> None:
    """Raises `InputError` unless the folder gives what its form gave when it was measured.

    This is a worker's job, so that nothing which the measuring left in memory can help.
    """
    record: Record = pickle.loads(order.recipe.record)
    readme = (order.folder / "README.md").read_text(encoding="utf-8")
    code = re.findall(r"^```\w*\n(.*?)^```$", readme, re.MULTILINE | re.DOTALL)[-1]
    run = _serving if order.server else _loading
    with run(code, order, record.probes) as respond:
        found = record.verify(respond, report)
    if not found.verified:
        raise InputError(f"run as its README says, {found.finding}.")


@contextmanager
def _loading(code: str, order: Reload, probes: Probes) -> Iterator[Responder]:
    use_kernels = order.experiment.settings.use_kernels
    if is_worker() and not use_kernels:
        refuse_hub_kernels_in_bitsandbytes()
    names: dict[str, Any] = {}
    with chdir(order.folder), redirect_stdout(sys.stderr), hub_kernels_in_transformers(use_kernels):
        exec(code, names)
    model = names["model"]
    if order.recipe.labels not in (None, getattr(model.config, "id2label", None)):
        raise InputError("run as its README says, it has other names for its labels.")

    def encode(probe: Probe) -> Mapping[str, Tensor]:
        arguments = (probe.messages, probe.tools) if probe.messages else (probe.text,)
        return dict(names["encode"](*arguments))

    with untimed():
        yield partial(ask_in_torch, model, names.get("tokenizer"), encode)


@contextmanager
def _serving(code: str, order: Reload, probes: Probes) -> Iterator[Responder]:
    """Starts the README's command, with the user's own program and on the measured device."""
    experiment = order.experiment
    _, *words = shlex.split(code)
    environment = {}
    if order.server == LLAMA_CPP:
        program, path = LLAMA_SERVER, LLAMA_SERVER.find(experiment.server.program)
        size = sum(file.stat().st_size for file in order.folder.glob("*.gguf"))
        device = ServerDevice(experiment, path, gpus_wanted(experiment, path), size)
        words += [*as_words(device.options()), "--offline", "--no-webui"]
    else:
        vllm = Vllm(experiment, lambda event: None)
        program, path = VLLM, vllm.program
        environment = vllm.choice_of_card()
    timeout = experiment.settings.request_timeout_s
    with started(program, [path, *words], order.folder, timeout, environment) as running:
        server = Endpoint(running.client)
        # llama-server applies its one adapter to every request that names none.
        adapter = None if order.server == LLAMA_CPP else server.model_named(ADAPTER_NAME)
        yield ServedModel(server, adapter, probes.tokenizer).as_a_user_would
