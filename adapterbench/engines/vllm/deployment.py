"""Starts vLLM with an experiment's arms and prompts."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from adapterbench.engines.servers.answers import questions_for
from adapterbench.engines.servers.interface import Adapter, Deployment
from adapterbench.engines.servers.passes import measure_in_server, servers_without_lora
from adapterbench.engines.servers.prompts import as_tokens, longest_request
from adapterbench.engines.transformers.arms.quantizer import admit_bitsandbytes
from adapterbench.engines.transformers.arms.refusals import why_not
from adapterbench.engines.transformers.tasks.text_generation import TextGeneration
from adapterbench.engines.transformers.tensors import count_parameters
from adapterbench.engines.vllm import flags
from adapterbench.engines.vllm.adapters import lora_folder
from adapterbench.engines.vllm.server import Vllm, VllmServer
from adapterbench.errors import InputError, NothingToCompare
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.events import AdapterBuilt, Report, Skipped
from adapterbench.schema.generation import AdapterInfo
from adapterbench.schema.result import ModelFacts, Parameters
from adapterbench.storage.fingerprint import without_local_paths
from adapterbench.worker.devices import Meta

# The server with LoRA on, one with it off, and a second such as a control.
_SERVERS_OF_A_RUN = 3


def measure(experiment: Experiment, report: Report) -> None:
    with in_vllm(experiment, report) as deployment:
        measure_in_server(experiment, deployment, report)


@contextmanager
def in_vllm(experiment: Experiment, report: Report) -> Iterator[Deployment]:
    settings = experiment.settings
    vllm = Vllm(experiment, report)
    report(vllm.describe())
    admit_bitsandbytes(experiment)
    skeleton = TextGeneration(experiment, Meta())
    prompter = skeleton.prompter
    with tempfile.TemporaryDirectory() as scratch:
        built = _adapters_in(Path(scratch), skeleton, report)
        # An arm's name may hold any letter, so the server knows each adapter by its folder's.
        arms: dict[str, Adapter] = {
            arm.name: built[arm.name].name if arm.adapter else None
            for arm in experiment.arms
            if not arm.skipped and (arm.name in built or not arm.adapter)
        }
        folders = {each.name: each.name for each in built.values()}
        if settings.under_load and len(built) == 1:
            [only] = folders
            folders |= {f"copy-{number}": only for number in range(1, settings.mixed_adapters)}
        parameters = count_parameters(skeleton.model.parameters())
        wants_lora_off = settings.lora_off and experiment.command == "run"
        room = vllm.room_for(weight_bytes(parameters, settings.dtype))
        servers = min(room, _SERVERS_OF_A_RUN) if wants_lora_off else 1
        context = int(min(longest_request(experiment, prompter), skeleton.context))
        given = flags.for_the_base(experiment, skeleton.revision, vllm.on_gpu)
        given |= {"--max-model-len": [str(context)], **vllm.sharing_with(servers)}
        if brought := next((spec for spec in experiment.adapters if spec.weights), None):
            assert brought.weights
            given |= flags.for_what_was_brought(brought, brought.weights.parent.absolute())
        infos = [each.info for each in built.values()]
        given |= flags.for_adapters(infos, at_once=len(folders), on_gpu=vllm.on_gpu)
        given |= vllm.own_flags
        modules = [f"{name}={Path(scratch, folder)}" for name, folder in folders.items()]
        serve = partial(vllm.serve, experiment.model, folder=Path.cwd())
        with serve(given | {"--lora-modules": modules}) as server:
            report(_facts(skeleton, server))
            context = int(min(server.context, skeleton.context))
            yield Deployment(
                server=server,
                requests=as_tokens(experiment, prompter, context, report),
                arms=arms,
                mixed=list(folders),
                must_differ={a.name for a in experiment.arms if a.adapter and a.adapter.trained},
                questions=questions_for(experiment, prompter, context, report),
                without_lora=partial(
                    servers_without_lora,
                    experiment,
                    partial(serve, flags.without_lora(given)),
                    has_room=lambda running: running + 1 < servers,
                    report=report,
                ),
            )


def weight_bytes(parameters: int, dtype: str) -> int:
    """Returns the size of a base in vLLM, which runs in half precision unless told otherwise."""
    return parameters * (4 if dtype == "float32" else 2)


class _Built(NamedTuple):
    name: str
    """The name of its folder, and its name in the server."""
    info: AdapterInfo


def _adapters_in(scratch: Path, skeleton: TextGeneration, report: Report) -> dict[str, _Built]:
    """Makes a folder for each arm that has an adapter which vLLM can run."""
    built = {}
    for number, arm in enumerate(skeleton.experiment.arms):
        if arm.skipped or not arm.adapter:
            continue
        name = f"lora-{number}"
        try:
            info = lora_folder(skeleton, arm, scratch / name, report)
            if arm.optional and not skeleton.reads_alike(arm.adapter):
                raise InputError(f"{arm.name}: its tokenizer gives other tokens than another's.")
        except InputError as error:
            if not arm.optional:
                raise
            report(Skipped(arm.name, why_not(error)))
        else:
            report(AdapterBuilt(arm.name, info))
            built[arm.name] = _Built(name, info)
    if not built:
        raise NothingToCompare("No model but the base can run in vLLM.")
    return built


def _facts(skeleton: TextGeneration, server: VllmServer) -> ModelFacts:
    experiment = skeleton.experiment
    # The adapters' folders are temporary ones.
    shown = {name: values for name, values in server.flags.items() if name != "--lora-modules"}
    words = without_local_paths(flags.as_words(flags.without_secrets(shown)), experiment.root)
    return ModelFacts(
        engine=server.engine.model_copy(update={"flags": words}),
        model_id=experiment.settings.model_id,
        model_revision=skeleton.revision,
        base_weights="random" if experiment.settings.random_weights else "pretrained",
        parameters=Parameters(base_params=count_parameters(skeleton.model.parameters())),
        base_dtypes=server.flags.get("--dtype"),
    )
