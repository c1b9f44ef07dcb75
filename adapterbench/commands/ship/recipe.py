"""Writes the Python that loads a saved form of transformers, and asks it something as text."""

import json
import shlex
from collections.abc import Iterator
from typing import Any

from adapterbench.commands.ship.events import ADAPTER_NAME, Recipe
from adapterbench.engines.transformers.arms.precisions import bitsandbytes_bits
from adapterbench.engines.transformers.tasks.answering import AnsweringInText
from adapterbench.engines.transformers.tensors import unwrapped
from adapterbench.engines.verifying.probes import Probes
from adapterbench.engines.verifying.responses import Probe
from adapterbench.experiment.experiment import Experiment
from adapterbench.hub import model_config

_LONGEST_ARGUMENTS = 50


def recipe_for(model: Any, workload: Any, probes: Probes, record: bytes) -> Recipe:
    experiment = workload.experiment
    is_adapter = hasattr(model, "peft_config")
    bits = bitsandbytes_bits(unwrapped(model))
    dtype = str(model.dtype).removeprefix("torch.")
    is_for_vllm = experiment.settings.task == "text-generation" and not (is_adapter or bits)
    in_vllm = ["vllm", "serve", ".", "--served-model-name", ADAPTER_NAME, "--host", "127.0.0.1"]
    if options := experiment.settings.chat_template_kwargs:
        in_vllm += ["--default-chat-template-kwargs", json.dumps(options)]
    return Recipe(
        code="\n".join(_lines(model, workload, probes)),
        precision=f"{bits} bits, computing in {dtype}" if bits else dtype,
        prompt_format=prompt_format(probes, experiment),
        record=record,
        labels=model.config.id2label if workload.output == "labels" else None,
        needs=experiment.model if is_adapter else None,
        vllm_command=shlex.join(in_vllm) if is_for_vllm else None,
    )


def prompt_format(probes: Probes, experiment: Experiment) -> str:
    """Describes how a prompt must reach the model, without any text of the user's data."""
    first = probes.items[0]
    if first.inputs:
        return "images or sound, through the processor in this folder"
    if not first.messages:
        return "plain text, laid out as in training, with no chat template"
    text = "a chat, through the chat template in this folder"
    if options := experiment.settings.chat_template_kwargs:
        text += f", with the options {json.dumps(options)}"
    if _has_a_system_prompt(first):
        text += (
            ". Send the system prompt that it was trained with, which is left out here since it "
            "may be private"
        )
    return text


def _has_a_system_prompt(probe: Probe) -> bool:
    return any(turn["role"] == "system" for turn in probe.messages or ())


def _lines(model: Any, workload: Any, probes: Probes) -> Iterator[str]:
    experiment = workload.experiment
    auto_class = workload.auto_class.__name__
    is_adapter = hasattr(model, "peft_config")
    generates = isinstance(workload, AnsweringInText)
    reader = "AutoTokenizer" if probes.tokenizer else workload.processor_class.__name__
    imported = [auto_class, reader, *(["GenerationConfig"] if is_adapter and generates else [])]
    if is_adapter:
        yield "from peft import PeftModel"
    yield f"from transformers import {', '.join(sorted(imported))}"
    yield ""
    trust = {"trust_remote_code": True} if experiment.trust_remote_code else {}
    name = "tokenizer" if probes.tokenizer else "processor"
    yield f"{name} = {_call(f'{reader}.from_pretrained', '.', trust)}"
    options = _loading_options(experiment) | trust
    if is_adapter:
        yield from _loading_an_adapter(unwrapped(model), workload, options)
    else:
        yield f"model = {_call(f'{auto_class}.from_pretrained', '.', {'dtype': 'auto'} | options)}"
    if probes.tokenizer:
        yield from ("", "")
        yield from _asking(probes, workload, generates)


def _loading_options(experiment: Experiment) -> dict[str, Any]:
    settings = experiment.settings
    # Left to itself, transformers downloads kernels, which are not those that were measured.
    options = {"device_map": settings.device, "use_kernels": settings.use_kernels}
    if settings.attn_implementation != "auto":
        options["attn_implementation"] = settings.attn_implementation
    return options


def _loading_an_adapter(base: Any, workload: Any, options: dict[str, Any]) -> Iterator[str]:
    experiment = workload.experiment
    published = model_config(experiment.model, workload.revision)
    arguments = {"revision": workload.revision, "dtype": str(base.dtype).removeprefix("torch.")}
    quantization = getattr(base.config, "quantization_config", None)
    if quantization and not published.get("quantization_config"):
        described = json.loads(quantization.to_json_string(use_diff=False))
        given = {key: value for key, value in described.items() if value and key[0] != "_"}
        arguments["quantization_config"] = given
    if workload.output == "labels":
        arguments["id2label"] = base.config.id2label
        arguments["label2id"] = {name: number for number, name in base.config.id2label.items()}
        arguments["ignore_mismatched_sizes"] = True
        arguments["pad_token_id"] = getattr(base.config, "pad_token_id", None)
    arguments = {key: value for key, value in arguments.items() if value is not None}
    loader = f"{workload.auto_class.__name__}.from_pretrained"
    yield f"base = {_call(loader, experiment.model, arguments | options)}"
    if workload.has_vocabulary:
        size = len(base.get_input_embeddings().weight)
        if published.get("text_config", published).get("vocab_size") not in (None, size):
            yield f"base.resize_token_embeddings({size})"
    if isinstance(workload, AnsweringInText):
        yield "# PEFT does not read the end tokens that lie beside an adapter."
        yield "base.generation_config = GenerationConfig.from_pretrained('.')"
    casting = "" if experiment.settings.autocast_adapter_dtype else ", autocast_adapter_dtype=False"
    yield f"model = PeftModel.from_pretrained(base, '.'{casting})"


def _asking(probes: Probes, workload: Any, generates: bool) -> Iterator[str]:
    """Yields a function `encode`, through which the check sends its prompts too, and an example."""
    first = probes.items[0]
    if first.messages:
        options = workload.experiment.settings.chat_template_kwargs
        yield "def encode(messages, tools=None):"
        yield "    return tokenizer.apply_chat_template("
        yield "        messages, tools=tools, add_generation_prompt=True, return_tensors='pt',"
        if options:
            yield f"        **{options!r},"
        yield "    )"
        turns = [{"role": "user", "content": "Hello"}]
        if _has_a_system_prompt(first):
            turns.insert(0, {"role": "system", "content": "Put your own system prompt here."})
        example = repr(turns)
    else:
        arguments = "text, return_tensors='pt', return_token_type_ids=False"
        if probes.tokenizer(first.text)["input_ids"] != first.ids:
            # The prompts were formatted by hand, and hold the start token already.
            arguments += ", add_special_tokens=False"
        yield "def encode(text):"
        yield f"    return tokenizer({arguments})"
        example = "'Hello'"
    yield from ("", "")
    yield f"inputs = encode({example}).to(model.device)"
    if generates:
        yield "output = model.generate(**inputs, max_new_tokens=16, do_sample=False)"
        yield "print(tokenizer.decode(output[0]))"
    else:
        yield "print(model(**inputs)[0])"


def _call(function: str, first: str, arguments: dict[str, Any]) -> str:
    """Returns the text of a call, with an argument on each line if it would be long."""
    words = [repr(first), *(f"{key}={value!r}" for key, value in arguments.items())]
    if len(", ".join(words)) <= _LONGEST_ARGUMENTS:
        return f"{function}({', '.join(words)})"
    return "\n".join([f"{function}(", *(f"    {word}," for word in words), ")"])
