"""The registry of engines, and what each states about itself."""

import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from adapterbench.errors import InputError
from adapterbench.experiment.adapter import AdapterSpec

ENGINES = {
    "transformers": "pytorch",
    "llama.cpp": "llama_cpp",
    "endpoint": "endpoint",
}
"""For each value of the setting `engine`, its folder in `engines/`, which holds an `ENGINE`."""

IDLE_IN_A_SERVER = (
    "dtype",
    "autocast_adapter_dtype",
    "attn_implementation",
    "cache_implementation",
    "use_kernels",
    "energy",
    "images",
    "audio",
    "batch_sizes",
    "general_text",
)
REFUSED_BY_A_SERVER = {
    "task": "A server only generates text.",
    "batch_size": "Use concurrency.",
    "num_beams": "Remove it.",
    "torch_compile": "Remove it.",
    "use_4bit": "Name a quantized file in gguf_model.",
    "use_8bit": 'Use gguf_type "q8_0".',
}


@dataclass(frozen=True)
class Engine:
    job: str
    """What the worker runs: a "module:function" that takes the experiment and a `Report`."""
    served: bool = False
    """Whether a server runs the arms.

    They are then not PEFT models in the worker, so they cannot be merged, trained or inspected.
    """
    remote: bool = False
    """Whether the base and the adapter are already loaded elsewhere.

    The experiment's folder then gives only the workload.
    """
    reads_gguf: bool = False
    label: str = ""
    """The engine's name in a heading, where the hardware does not imply it."""
    idle: Sequence[str] = ()
    """Settings that it has no use for."""
    refused: Mapping[str, str] = field(default_factory=dict)
    """Settings that it cannot obey, each with what to do instead."""
    check_adapter: Callable[[AdapterSpec], Iterable[InputError]] = lambda adapter: ()


def engine_named(name: str) -> Engine:
    engine: Engine = pkgutil.resolve_name(f"adapterbench.engines.{ENGINES[name]}:ENGINE")
    return engine


def engine_label(name: str) -> str:
    """Returns the engine's label for a heading.

    A stored result may come from an engine that is not installed here, whose name is then used.
    """
    return engine_named(name).label if name in ENGINES else name
