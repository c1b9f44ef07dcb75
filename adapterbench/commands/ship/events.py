"""What the workers of `ship` are asked, and what they report."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from adapterbench.answers.questions import Generated
from adapterbench.experiment.arms import ArmSpec
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.events import ArmFact, Message
from adapterbench.schema.generation import Matches

LLAMA_CPP = "llama.cpp"
VLLM = "vllm"
IN_A_SERVER = "server"
"""The purpose that marks the `Timed` events of the forms that run in a server."""
GGUF_FORMS = {"gguf-q8_0": "q8_0", "gguf-q4_k_m": "q4_k_m"}
"""The merged forms for llama.cpp, each with llama.cpp's name for its precision."""


ADAPTER_NAME = "adapter"
"""The name under which vLLM serves a form, whether that is merged or not."""


@dataclass(frozen=True)
class ShipOptions:
    server: str | None = None
    """The engine in which `served` run."""
    served: Sequence[ArmSpec] = ()
    """The forms that run in a server. The others are the experiment's arms."""
    named: Sequence[str] = ()
    """The forms that --form asked for."""
    in_full: Collection[str] = ()
    """The models that this worker scores on all rows. The others get only the first look."""
    alone: str | None = None
    """The one form of a worker that scores it without the base."""
    memory_gib: float | None = None
    target: Path | None = None
    """The folder to write a form to."""
    target_is_ours: bool = False
    """Whether that is a folder in the cache, since a server needs files and none was named."""
    scratch: Path = Path()
    """Where each served form has its folder, from being measured to being written."""


class Glanced(Message):
    """One model's outputs on the rows of the first look."""

    outputs: Generated


class FirstLook(Message):
    """The marks of all models so far on those rows."""

    matches: Matches


@dataclass(frozen=True)
class Recipe:
    """How a written form is used, and what it must then give."""

    code: str
    """The last code block of its README: Python, or the command that starts a server."""
    precision: str
    prompt_format: str
    record: bytes
    """The `Record` of the measured form, pickled, since the parent has no torch."""
    labels: Mapping[int, str] | None = None
    needs: str | None = None
    """The base that it needs beside its own files, if it needs one."""
    vllm_command: str | None = None
    """For a form of transformers that vLLM can load too, how to serve it."""


class Served(Message):
    """A form, as its server ran it."""

    form: str
    size_bytes: int
    precision: str
    peak_ram_mb: float
    on_gpu: bool
    on_card_mb: float | None
    """How far the card's free memory fell while the server ran, its CUDA context included."""
    divergence: float | None
    """The KL divergence of its predictions from the adapter's."""
    command: Sequence[str]
    """The words that start it, after the program's name, in which `HERE` stands for its folder."""
    recipe: Recipe | None
    """It is made only if a form is to be written."""
    is_alone: bool = False
    """Whether there was no memory for the other forms' servers beside it."""


HERE = "\0here"
"""In a command, this stands for the form's folder. No path can hold its first character."""


def command_in(folder: Path | str, program: str, words: Sequence[str]) -> str:
    """Returns the command that serves a form which lies in `folder`."""
    return shlex.join([program, *(word.replace(HERE, str(folder)) for word in words)])


class FitsAlone(ArmFact):
    """A form that was skipped for lack of memory has been scored in a worker of its own."""

    skipped: None = None


class Saved(Message):
    recipe: Recipe


class Written(Message):
    """The attempt to write the form has ended, with an error if it failed."""

    form: str | None = None
    error: str | None = None
    precision: str | None = None
    size_mb: float | None = None
    serve_command: str | None = None


@dataclass(frozen=True)
class Draft:
    """The order to save one form, into a folder whose files count only once they are checked."""

    experiment: Experiment
    form: str
    folder: Path
    correct: Mapping[str, float]
    """By the hash of each row, whether the form answered it correctly when it was measured."""
    adapters_divergence: float | None
    """How far the adapter moved the base's predictions."""


@dataclass(frozen=True)
class Reload:
    """The order to check a written folder, by running the last code block of its README."""

    experiment: Experiment
    folder: Path
    recipe: Recipe
    server: str | None
