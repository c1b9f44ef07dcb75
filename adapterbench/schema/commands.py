"""The sections of `compare`, `ship` and `calibrate`."""

from adapterbench.schema.generation import Matches
from adapterbench.schema.sections import (
    BetweenRuns,
    Gated,
    Hardware,
    HasOverhead,
    IntervalParts,
    Overhead,
    Scores,
    Section,
    TimeChange,
)


class ComparedAdapter(Gated, Scores, TimeChange, HasOverhead):
    """The overhead is against the base. The changes and the verdict are against the reference."""

    name: str
    source: str
    """The path or the name that was given for it."""
    method: str | None = None
    error: str | None = None
    change_parts: IntervalParts | None = None
    adapter_size_mb: float | None = None
    peak_ram_memory_mb: float | None = None
    peak_accelerator_memory_mb: float | None = None
    beaten_by: list[str] = []
    """The adapters that are both faster and better, each beyond its interval."""


class Comparison(Section):
    """What `compare` found."""

    reference: str | None = None
    choice: str | None = None
    """The adapter that is advised, if one can be."""
    advice: str | None = None
    """The advice as a sentence."""
    threshold: float | None = None
    passed: bool | None = None
    """True if every adapter ran and passed every gate, False if one failed, and otherwise None."""
    could_not_tell: list[str] = []
    candidates: list[ComparedAdapter] = []


class ShippedForm(Scores, HasOverhead):
    """Its changes in quality are against the adapter as it was trained."""

    name: str
    engine: str | None = None
    """The server in which it was measured, if it was not measured in transformers."""
    precision: str | None = None
    """The dtype or the GGUF type in which that server ran it."""
    skipped: str | None = None
    against: str | None = None
    """What its overhead is against: the base, or in a server another form there."""
    scored_in_full: bool = True
    """If false, its marks are from the first look at a few rows."""
    fits_only_alone: bool = False
    """Whether it did not fit in memory beside the base, and so was scored but not timed."""
    total_time: float | None = None
    size_mb: float | None = None
    """The size of all that must be loaded."""
    peak_ram_memory_mb: float | None = None
    peak_accelerator_memory_mb: float | None = None
    shift: float | None = None
    """How far it moves the adapter's predictions, over how far the adapter moved the base's."""
    keeps_quality: bool | None = None
    """True if it is kept, false if it is lost, and None if that could not be told."""
    reasons: list[str] = []
    """Why it loses the adapter's quality."""
    could_not_tell: list[str] = []
    fits: bool | None = None
    """Whether it fits in `--memory`."""

    @property
    def arm(self) -> str:
        """The name under which `generation_info` holds its marks."""
        return arm_name(self.name, self.engine)


def arm_name(form: str, engine: str | None) -> str:
    """Returns a name that tells a form in a server from the same one in transformers."""
    return f"{form} in {engine}" if engine and not form.startswith("gguf") else form


class Shipping(Section):
    """What `ship` found and wrote."""

    engine: str = "transformers"
    """The engine that the advice is for."""
    choice: str | None = None
    """The form that is advised, if one can be."""
    advice: str | None = None
    smallest: str | None = None
    """The smallest form that keeps the quality."""
    memory_gib: float | None = None
    written: str | None = None
    """The folder that was written."""
    written_form: str | None = None
    written_precision: str | None = None
    """The precision of the written files, which may be lower than the one that was timed."""
    written_mb: float | None = None
    """The size of the written files."""
    write_error: str | None = None
    serve_command: str | None = None
    """The command that serves the written form, where that is one for a server."""
    first_look: Matches | None = None
    """Every model's marks on a few rows, from which it was decided which to score in full."""
    forms: list[ShippedForm] = []


class Recovery(Overhead):
    """A planted cost, and the overhead that was found of it."""

    name: str
    planted_pct: float
    passed: bool


class Calibration(Section):
    """What `calibrate` found."""

    passed: bool = False
    error: str | None = None
    smallest_detectable_pct: float | None = None
    """The smallest overhead that a run would detect four times in five."""
    checks: list[Recovery] = []
    advice: list[str] = []
    between_runs: BetweenRuns | None = None
    generations: int = 0
    model_id: str
    hardware: Hardware
