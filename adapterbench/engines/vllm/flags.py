"""The flags of `vllm serve`: the tightest that the adapters allow, with the user's own on top."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from adapterbench.engines.vllm import RANKS, highest_rank
from adapterbench.errors import InputError
from adapterbench.experiment.adapter import GENERATION_CONFIG, AdapterSpec
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.generation import AdapterInfo

Flags = dict[str, list[str]]
"""Each flag with its values."""

TARGETS = "--lora-target-modules"
HIDDEN = "<hidden>"
_SECRET = r"(?:key|token|secret|password)"
# The run decides where its server listens, who may use it, and what it serves under which name.
_OF_THE_RUN = ("--host", "--port", "--uds", "--model", "--served-model-name", "--lora-modules")


def users_flags(words: Sequence[str]) -> Flags:
    """Reads --vllm-args. Raises `InputError` for a flag that the run must set itself."""
    flags: Flags = {}
    values: list[str] | None = None
    for word in words:
        if re.match(r"--?[A-Za-z]", word):
            name, has_value, value = word.partition("=")
            # vLLM takes underscores for dashes, except in the keys that follow a dot.
            head, dot, keys = name.partition(".")
            values = flags[head.replace("_", "-") + dot + keys] = [value] if has_value else []
        elif values is None:
            raise InputError("--vllm-args: begin with a flag, as in '--dtype float16'.")
        else:
            values.append(word)
    for name in flags.keys() & _OF_THE_RUN:
        raise InputError(f"--vllm-args: the run sets {name} itself. Remove it.")
    return flags


def for_the_base(experiment: Experiment, revision: str | None, on_gpu: bool) -> Flags:
    """Returns the flags that follow from the settings."""
    settings = experiment.settings
    flags: Flags = {}
    if revision:
        flags["--revision"] = [revision]
    if settings.dtype != "auto":
        flags["--dtype"] = [settings.dtype]
    if settings.random_weights:
        flags["--load-format"] = ["dummy"]
    if experiment.trust_remote_code:
        flags["--trust-remote-code"] = []
    if not on_gpu:
        # On a CPU, compiling takes many minutes, and there are no CUDA graphs to capture.
        flags["--enforce-eager"] = []
    return flags


def for_adapters(adapters: Sequence[AdapterInfo], at_once: int, on_gpu: bool) -> Flags:
    """Returns the flags that turn LoRA on, for no more than these adapters need.

    Left to itself, vLLM wraps every linear layer, and pads each to a rank of 16.
    """
    rank = max(highest_rank(adapter.peft_config) for adapter in adapters)
    # On a CPU, a request for the base gets the LoRA of the last slot, so that one must stay empty.
    slots = at_once if on_gpu else at_once + 1
    flags = {
        "--enable-lora": [],
        "--max-lora-rank": [str(padded(rank))],
        "--max-loras": [str(slots)],
    }
    modules = {name.rpartition(".")[2] for adapter in adapters for name in adapter.modules}
    is_of_experts = any(".experts" in name for adapter in adapters for name in adapter.modules)
    # vLLM joins a mixture's experts into one module, which has a name of its own.
    if not is_of_experts:
        flags[TARGETS] = sorted(modules)
    return flags


def for_what_was_brought(adapter: AdapterSpec, folder: Path | str) -> Flags:
    """Returns the flags that make vLLM read the tokenizer and the end tokens beside an adapter."""
    flags = {}
    if adapter.tokenizer_folder:
        flags["--tokenizer"] = [str(folder)]
    if adapter.weights and adapter.weights.with_name(GENERATION_CONFIG).is_file():
        flags["--generation-config"] = [str(folder)]
    return flags


def padded(rank: int) -> int:
    return next(allowed for allowed in RANKS if allowed >= rank)


def without_lora(flags: Flags) -> Flags:
    return {name: values for name, values in flags.items() if "lora" not in name}


def as_words(flags: Mapping[str, Iterable[str]]) -> list[str]:
    return [word for name, values in flags.items() for word in (name, *values)]


def without_secrets(flags: Flags) -> Flags:
    """Returns the flags as they may be saved and shown."""
    return {
        name: [HIDDEN if _is_secret(name, value) else value for value in values]
        for name, values in flags.items()
    }


def secrets_in(flags: Flags) -> list[str]:
    return [value for name, values in flags.items() for value in values if _is_secret(name, value)]


def _is_secret(name: str, value: str) -> bool:
    """Recognises a key by its flag's name, by its name inside JSON, or as a password in a URL."""
    in_name = re.search(rf"[-_.]{_SECRET}$|^--api-k|^--hf-t", name, re.IGNORECASE)
    in_value = re.search(rf"{_SECRET}\W?\s*[:=]|://[^/\s]*@", value, re.IGNORECASE)
    return bool(in_name or in_value)
