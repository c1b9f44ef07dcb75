"""Finds an experiment's arms in a running server."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace

from adapterbench.engines.servers.answers import questions_for
from adapterbench.engines.servers.interface import Deployment
from adapterbench.engines.servers.openai import Endpoint, client_for
from adapterbench.engines.servers.passes import measure_in_server
from adapterbench.engines.servers.prompts import as_text
from adapterbench.engines.servers.proof import require_same_base
from adapterbench.engines.transformers.tasks.pretrained import Checkpoint
from adapterbench.engines.transformers.tasks.prompting import Prompter
from adapterbench.experiment.adapter import holds_adapter
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.loading import load_experiment
from adapterbench.schema.events import Note, Report
from adapterbench.schema.result import ModelFacts
from adapterbench.schema.sections import Hardware
from adapterbench.settings.layers import Layer

_ONE_CLIENT = {"concurrency": None, "request_rate": None, "latency_target": None}


def measure(experiment: Experiment, report: Report) -> None:
    with at_endpoint(experiment, report) as deployment:
        measure_in_server(experiment, deployment, report)


@contextmanager
def at_endpoint(experiment: Experiment, report: Report) -> Iterator[Deployment]:
    given = experiment.server
    if not (given.url and given.base_name):
        raise experiment.error("engine", "only --endpoint URL can name a server, for a plain run.")
    with ExitStack() as stack:
        client = stack.enter_context(closing(client_for(given.url, experiment)))
        server = Endpoint(client, given.base_name)
        where = f"{server.engine.name} at {client.address}"
        report(Hardware(device="endpoint", accelerator_type=where))
        report(ModelFacts(model_id=given.base_name, engine=server.engine))
        adapters = [server.adapter_named(name) for name in dict.fromkeys(given.adapter_names)]
        for text in _notes(experiment, len(adapters)):
            report(Note(text))
        specs = (arm for arm in experiment.arms if not arm.skipped)
        arms = {arm.name: adapters[0] if arm.adapter else None for arm in specs}
        trained = {name for name, adapter in arms.items() if adapter is not None}
        requests = as_text(experiment, report)
        questions = []
        if experiment.examples:
            prompter = Prompter(Checkpoint(experiment), sys.maxsize)
            questions = questions_for(experiment, prompter, server.context, report)
        deployment = Deployment(
            server=server,
            requests=requests,
            arms=arms,
            mixed=adapters,
            must_differ=trained,
            questions=questions,
            as_trained=_as_trained,
        )
        if given.base_url:
            second = stack.enter_context(closing(client_for(given.base_url, experiment)))
            other = Endpoint(second, given.base_name)
            require_same_base(deployment, other, report)
            if other.has_adapters:
                problem = f"The server at {second.address} has adapters too, so LoRA is on in both."
                report(Note(f"{problem} The cost of enabling it is then only a control."))
            deployment = replace(
                deployment, without_lora=lambda: nullcontext([other]), lora_off_was_named=True
            )
        yield deployment


def _as_trained(experiment: Experiment) -> Experiment:
    """Returns the experiment with the folder's own adapter, which a run here does not need."""
    folder = experiment.folder
    if (experiment.adapter and experiment.adapter.weights) or not folder:
        return experiment
    if not (experiment.settings.adapter_id or holds_adapter(folder)):
        return experiment
    overrides = [layer for layer in experiment.layers if layer.folder is None]
    in_torch = Layer("the check", {"engine": "transformers", **_ONE_CLIENT})
    return load_experiment(folder, [*overrides, in_torch], experiment.trust_remote_code)


def _notes(experiment: Experiment, adapters: int) -> Iterator[str]:
    given = experiment.server
    under_load = experiment.settings.under_load
    if not given.base_url:
        yield (
            "This server's base may pay for LoRA being enabled, which the overhead leaves out. To "
            "measure that, name a second server with LoRA off in --base-endpoint."
        )
    if adapters > 1 and not under_load:
        yield "The further adapters serve only in a mixed load. Set request_rate or concurrency."
    if adapters == 1 and under_load:
        yield "There is no mixed load. For one, give --adapter-name several times."
