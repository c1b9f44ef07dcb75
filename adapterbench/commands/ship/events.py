"""What the workers of `ship` are asked, and what they report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from adapterbench.answers.questions import Question, row_ids
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.events import ArmFact, Message

GGUF = "llama.cpp"
"""The purpose that marks the `Timed` events from llama.cpp."""
GGUF_FORMS = {"gguf-q8_0": "q8_0", "gguf-q4_k_m": "q4_k_m"}
"""The forms that run in llama.cpp, each with llama.cpp's name for its precision."""
GGUF_FILE = "model.gguf"
"""The name that a GGUF form has in the written folder."""


@dataclass(frozen=True)
class ShipOptions:
    gguf_forms: Sequence[str]
    """The forms that run in llama.cpp. The others are the experiment's arms."""
    memory_gib: float | None = None
    target: Path | None = None
    """The folder to write a form to."""
    form: str | None = None
    """The one form to write or to score alone. With None, the chosen form is written."""
    scratch: Path = Path()
    """The folder in which the GGUF files wait, from being measured to being written."""


@dataclass(frozen=True)
class Draft:
    """The order to write one form, into a folder that gets its name only once it is checked."""

    experiment: Experiment
    form: str
    folder: Path
    correct: Mapping[str, float]
    """By the hash of each row, whether the form answered it correctly when it was measured."""

    def measured_marks(self, questions: Sequence[Question]) -> dict[int, bool]:
        """Returns by row whether the form was right, for the questions that were marked."""
        ids = row_ids(self.experiment.examples)
        rows = (question.row for question in questions)
        return {row: bool(self.correct[ids[row]]) for row in rows if ids[row] in self.correct}


class Served(Message):
    """A GGUF form, as its server ran it."""

    form: str
    size_bytes: int
    peak_ram_mb: float
    on_gpu: bool
    on_card_mb: float | None
    """How far the card's free memory fell while the server ran, its CUDA context included."""
    divergence: float | None
    """The KL divergence of its predictions from the adapter's."""


class FitsAlone(ArmFact):
    """A form that was skipped for lack of memory has been scored in a worker of its own."""

    skipped: None = None


class Written(Message):
    """The attempt to write the form has ended, with an error if it failed."""

    error: str | None = None


class Saved(Message):
    """What a fresh process needs to load the written form, and what it should then give."""

    auto_class: str
    base: dict[str, Any] | None
    """For an adapter, the arguments with which its base is loaded."""
    vocabulary: int | None
    """The size to which that base is resized, if it is."""
    device: str
    use_kernels: bool
    checks: bytes
    """The `Checks`, pickled, since they hold tensors and the parent has no torch."""


@dataclass(frozen=True)
class Reload:
    """The order for the process that loads the written form again."""

    folder: Path
    saved: Saved
    trust_remote_code: bool
