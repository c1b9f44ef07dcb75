"""Finds an experiment's arms in a running server."""

import math
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager

from adapterbench.engines.endpoint.server import Endpoint
from adapterbench.experiment import Experiment
from adapterbench.schema.messages import Note, Report
from adapterbench.schema.run import Hardware, ModelFacts
from adapterbench.worker.servers.answers import questions_for
from adapterbench.worker.servers.client import Client
from adapterbench.worker.servers.interface import Deployment
from adapterbench.worker.servers.passes import measure_in_server
from adapterbench.worker.servers.prompts import as_text
from adapterbench.worker.workloads.pretrained import Checkpoint
from adapterbench.worker.workloads.prompting import Prompter


def measure(experiment: Experiment, report: Report) -> None:
    with at_endpoint(experiment, report) as deployment:
        measure_in_server(experiment, deployment, report)


@contextmanager
def at_endpoint(experiment: Experiment, report: Report) -> Iterator[Deployment]:
    given, key = experiment.server, experiment.server.key()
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
        if len(adapters) == 1 and experiment.settings.concurrency:
            report(Note("There is no mixed load. For one, give --adapter-name several times."))
        specs = (arm for arm in experiment.arms if not arm.skipped)
        arms = {arm.name: adapters[0] if arm.adapter else None for arm in specs}
        trained = {name for name, adapter in arms.items() if adapter is not None}
        requests, questions = as_text(experiment, report), []
        if experiment.examples:
            prompter = Prompter(Checkpoint(experiment), sys.maxsize)
            questions = questions_for(experiment, prompter, math.inf, report)
        yield Deployment(server, requests, arms, adapters, trained, questions=questions)
