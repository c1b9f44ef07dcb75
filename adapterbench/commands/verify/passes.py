"""The worker of `verify`: loads the adapter in PEFT, opens the other model, and compares them."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from transformers import AutoTokenizer

from adapterbench.commands.verify.command import VerifyOptions
from adapterbench.engines.llama_cpp import gguf_files
from adapterbench.engines.llama_cpp.placement import ServerDevice, gpus_wanted
from adapterbench.engines.llama_cpp.server import LLAMA_SERVER
from adapterbench.engines.servers.interface import Adapter
from adapterbench.engines.servers.openai import Endpoint, client_for
from adapterbench.engines.servers.served import ServedModel
from adapterbench.engines.transformers.arms.precisions import bitsandbytes_bits
from adapterbench.engines.transformers.arms.quantizer import admit_bitsandbytes
from adapterbench.engines.transformers.passes.bench import load_base
from adapterbench.engines.transformers.tasks.pretrained import Checkpoint
from adapterbench.engines.transformers.tasks.text_generation import TextGeneration
from adapterbench.engines.verifying import diagnosis
from adapterbench.engines.verifying.diagnosis import Subject
from adapterbench.engines.verifying.in_torch import ask_in_torch
from adapterbench.engines.verifying.responses import NoChatTemplate, Probe
from adapterbench.engines.verifying.rounding import Precision
from adapterbench.engines.verifying.trained import Trained, for_reference
from adapterbench.errors import first_line
from adapterbench.experiment.arms import ADAPTER
from adapterbench.experiment.experiment import Experiment
from adapterbench.files import label
from adapterbench.schema.events import Note, Progress, Report, Verified
from adapterbench.settings.layers import Layer

# llama-server would otherwise reserve the whole context of the model. A longer prompt is left out.
_CONTEXT = 8192


def verify(experiment: Experiment, report: Report) -> None:
    options = experiment.options_as(VerifyOptions)
    # The CPU is the default here, since the server may well fill the card.
    chosen = {key: experiment.settings.to_dict()[key] for key in ("device", "dtype")}
    reference = for_reference(experiment).changed(
        **{key: value for key, value in chosen.items() if value != "auto"}
    )
    with ExitStack() as stack:
        # A wrong address or name should show before a large base is loaded.
        served = None
        if not options.against or options.against.is_file():
            served = stack.enter_context(_server(experiment, report))
        else:
            # The folder may hold quantized weights.
            admit_bitsandbytes(experiment.changed(use_4bit=True))
        workload = load_base(reference, report).workload
        assert isinstance(workload, TextGeneration)
        trained = Trained(workload, experiment.arms[1])
        template_options = experiment.settings.chat_template_kwargs
        if served:
            server, adapter, name = served
            model = ServedModel(server, adapter, trained.probes.tokenizer, template_options)
            subject = model.subject(name, by_ids=False, weight_bits=options.weight_bits)
        else:
            subject = _folder(workload)
        report(Verified(ADAPTER, diagnosis.verify(trained, subject, report)))


@contextmanager
def _server(experiment: Experiment, report: Report) -> Iterator[tuple[Endpoint, Adapter, str]]:
    """Yields the server, what selects the model in it, and a name for that model."""
    given = experiment.server
    file = experiment.options_as(VerifyOptions).against
    if given.url:
        [name] = given.adapter_names
        with closing(client_for(given.url, experiment)) as client:
            server = Endpoint(client, given.base_name)
            adapter = server.adapter_named(name) if given.base_name else server.model_named(name)
            if isinstance(adapter, int) and not server.is_on_by_default(adapter):
                report(Note(f"Only requests that select {name} get it alone, as those here did."))
            yield server, adapter, f"{name} in {server.engine.name} at {client.address}"
        return
    assert file
    program = LLAMA_SERVER.find(given.program)
    gguf_files.require_readable(file)
    report(Progress("start_server"))
    device = ServerDevice(
        experiment, program, gpus_wanted(experiment, program), file.stat().st_size
    )
    with device.serve(file, [], {"parallel": 1, "ctx-size": _CONTEXT}) as started:
        yield Endpoint(started.client), None, label(file)


def _folder(workload: TextGeneration) -> Subject:
    """Loads a merged model as a user's script would: in its own dtype, with its own tokenizer."""
    experiment = workload.experiment
    folder = experiment.options_as(VerifyOptions).against
    assert folder
    named = Layer("--against", {"model_id": label(folder)})
    own = experiment.changed(model_id=label(folder), revision=None)
    own = replace(own, model=str(folder), layers=[*experiment.layers, named])
    checkpoint = Checkpoint(own)
    tokenizer = checkpoint.load(AutoTokenizer)
    placement = workload.device.placement()
    model = checkpoint.load(workload.auto_class, dtype="auto", use_kernels=False, **placement)
    precision = Precision(model.dtype, bitsandbytes_bits(model))
    encode = partial(_encoded, tokenizer, experiment.settings.chat_template_kwargs)
    respond = partial(ask_in_torch, model.eval(), tokenizer, encode)
    return Subject(label(folder), respond, precision=precision)


def _encoded(tokenizer: Any, template_options: Mapping[str, Any], probe: Probe) -> Any:
    if not probe.messages:
        return tokenizer(probe.text, return_tensors="pt", return_token_type_ids=False)
    try:
        return tokenizer.apply_chat_template(
            probe.messages,
            tools=probe.tools,
            add_generation_prompt=True,
            return_tensors="pt",
            **template_options,
        )
    except Exception as error:
        raise NoChatTemplate(first_line(error)) from error
