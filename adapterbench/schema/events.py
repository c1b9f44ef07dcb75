"""The events that a worker reports, and `Measurements`, which collects them.

They are sent one by one, so a fault loses no earlier one. A "group" is several experiments that
share one worker and one base, and each of them is a "member".
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar, dataclass_transform

from adapterbench.schema.generation import (
    AdapterInfo,
    Answers,
    Compilation,
    Consumption,
    Energy,
    Matches,
    MemoryLog,
    Prompt,
    Quality,
    Stage,
    StepCounts,
)
from adapterbench.schema.result import ModelFacts
from adapterbench.schema.sections import Hardware
from adapterbench.schema.training import TrainingMemory
from adapterbench.schema.verification import Verification
from adapterbench.stats.samples import Generation

StopReason = Literal["num_inference_runs", "precision_pct", "time_budget_s", "need"]

# A sample's "purpose" names the measurement that it belongs to.
TIMING = "timing"
"""The purpose of the samples that a command's own overheads come from."""
LOAD = "load"
"""The purpose of samples with a number of clients at once."""
TRAFFIC = "traffic"
"""The purpose of samples with requests that arrive at a rate."""
ENABLING = "enabling"
"""The purpose of samples that compare with a server that has LoRA off."""


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Message:
    """The base class of events. Each subclass becomes a frozen dataclass.

    A study defines its own messages in its folder.
    """

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)


class Progress(Message):
    stage: str
    seconds_left: float | None = None
    about: str | None = None
    """The part that is under way, in a study that consists of several runs."""
    done: tuple[int, int] | None = None
    """How many parts of the stage are done, such as answers, and how many it has in all."""
    detail: str | None = None
    """What the stage is at, such as the model that answers, or the run that is waited for."""


class Forecast(Message):
    """How long one round of all arms will take. Timing takes that or its budget, if longer."""

    round_s: float


class Finished(Message):
    """A line for the screen, which says how one part of a study or a group of runs ended."""

    text: str


class Note(Message):
    """A warning for the result, with advice."""

    text: str
    member: str | None = None
    """In a group, the one experiment that it concerns."""
    topic: str | None = None
    """Of several notes on one topic, only the first is kept."""


class MemoryRead(Message):
    log: MemoryLog
    member: str | None = None


class ArmFact(Message):
    """A fact about one arm. The field that a subclass adds goes into the arm's result as it is."""

    arm: str


class Skipped(ArmFact):
    skipped: str


class OutOfMemory(Skipped):
    """An arm that does not fit in memory."""


class MemorySuspect(Message):
    """Names the arm that is to blame if memory runs out from now on."""

    arm: str


class TrainingWeighed(Message):
    """The memory that an arm needs for training."""

    arm: str
    memory: TrainingMemory


class SamplesDiscarded(Message):
    """Drops the samples so far: they give no sound figure, or timing restarts with other arms."""

    purpose: str = TIMING


class Prompts(Message):
    by_category: dict[str, list[Prompt]]


class Load(Message):
    """The work of one run of a category, in its task's unit. It is not a server's load."""

    delivers: float
    """The units, such as tokens or images, that the run puts out."""
    volumes: dict[str, float]
    """The amount of work in each stage."""
    params: dict[str, Any]


class Work(Message):
    """What the figures need to know of a task."""

    unit: str = "tokens"
    stages: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The phases that make up each stage."""
    by_category: dict[str, Load] = field(default_factory=dict)


class Staged(Message):
    """The time and memory of a stage that comes before the runs, such as loading the data."""

    name: str
    stage: Stage


class EnergyMeasured(Message):
    energy: Energy
    by_stage: dict[str, Consumption] = field(default_factory=dict)


class Peak(Message):
    """MiB that one arm needs for one category, and what the process held with all arms loaded."""

    arm: str
    category: str
    ram: float
    process_ram: float
    allocated: float | None
    reserved: float | None
    by_phase: dict[str, tuple[float, float | None]] = field(default_factory=dict)
    """The RAM and the accelerator memory of each phase."""
    alone: bool = False
    """Whether this was measured in a process with only this arm."""


class SizeMeasured(ArmFact):
    size_bytes: int


class AdapterBuilt(ArmFact):
    adapter: AdapterInfo


class Compiled(ArmFact):
    compile: Compilation


class Verified(ArmFact):
    verification: Verification


class WorkCounted(ArmFact):
    counts: dict[str, StepCounts]


class ByArm(Message):
    """An event with a value for each arm. In a group, each member sees only those of its own."""

    by_arm: dict[str, Any]


class Scored(ByArm):
    """How each arm's output compares with the base's, or a form's with the adapter's."""

    by_arm: dict[str, Quality]


class GeneralLoss(ByArm):
    """Each arm's loss on general text, from which its forgetting is worked out."""

    by_arm: dict[str, float]


class Timed(Message):
    """The one event of the measuring loop: the arms have run one request."""

    generation: Generation
    outputs: dict[str, Any] = field(default_factory=dict)
    """What each arm produced, such as its text or its loss."""
    purpose: str = TIMING


class LoadBlock(Message):
    """One arm's block of requests under load.

    Each request is a list of seconds: those to its first token, and then those between tokens.
    """

    adapters: int
    seconds: float
    requests: list[list[float]]


class RateEnded(Message):
    """An arm gets no figure at this rate, and is sent no higher one."""

    request_rate: float
    arm: str
    adapters: int
    cause: str
    capacity: float | None = None
    """The requests a second that a server got through while it fell behind."""


class Stopped(Message):
    """Why the sampling for one purpose ended."""

    reason: StopReason
    purpose: str = TIMING
    member: str | None = None


class Failure(Message):
    cause: str
    bad_input: bool = False
    out_of_memory: bool = False
    all_skipped: bool = False
    too_busy: bool = False


@dataclass
class ValidationResult:
    """How one experiment fits its base, by a dry run."""

    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    base_loaded: bool = False
    built: bool = False
    """Whether PEFT could build the adapter without the base's weights."""
    config: dict[str, Any] | None = None
    """The adapter's config as PEFT understood it, with its defaults filled in."""


Event = Message | Answers | Matches | Hardware | ModelFacts
Report = Callable[[Event], None]
Kind = TypeVar("Kind", bound=Event)


@dataclass
class Measurements:
    """All events so far. Those without a field here are found by their kind."""

    stage: str = "start"
    hardware: Hardware = field(default_factory=Hardware)
    model: ModelFacts = field(default_factory=ModelFacts)
    prompts: dict[str, list[Prompt]] = field(default_factory=dict)
    work: Work = field(default_factory=Work)
    generations: list[Generation] = field(default_factory=list)
    """The generations whose purpose is `TIMING`."""
    events: list[Event] = field(default_factory=list)
    shared_with: list[str] = field(default_factory=list)
    """The other members of the group, where this is one member's view of it."""

    def add(self, event: Event) -> None:
        match event:
            case Progress():
                self.stage = event.stage
                return
            case SamplesDiscarded():
                vars(self).update(vars(self.without_samples(event.purpose)))
            case Hardware():
                self.hardware = event
            case ModelFacts():
                self.model = event
            case Prompts():
                self.prompts = event.by_category
            case Work():
                self.work = event
            case Timed() if event.purpose == TIMING:
                self.generations.append(event.generation)
        self.events.append(event)

    def of_kind(self, kind: type[Kind], arm: str | None = None) -> list[Kind]:
        found = (event for event in self.events if isinstance(event, kind))
        return [event for event in found if arm is None or vars(event)["arm"] == arm]

    def last(self, kind: type[Kind], arm: str | None = None) -> Kind | None:
        return next(reversed(self.of_kind(kind, arm)), None)

    def timed(self, purpose: str = TIMING) -> list[Timed]:
        return [event for event in self.of_kind(Timed) if event.purpose == purpose]

    @property
    def stopped_by(self) -> StopReason | None:
        stops = reversed(self.of_kind(Stopped))
        return next((stop.reason for stop in stops if stop.purpose == TIMING), None)

    def without_samples(self, purpose: str = TIMING) -> "Measurements":
        """Returns a copy without the samples of `purpose`.

        For a side measurement, only its own samples go. For `TIMING`, those of every purpose go.
        """

        def is_dropped(event: Event) -> bool:
            return isinstance(event, Timed | Stopped) and purpose in (TIMING, event.purpose)

        events = [event for event in self.events if not is_dropped(event)]
        generations = [] if purpose == TIMING else self.generations
        return replace(self, generations=generations, events=events)

    @property
    def warnings(self) -> list[str]:
        texts: dict[str, str] = {}
        for note in self.of_kind(Note):
            texts.setdefault(note.topic or note.text, note.text)
        return list(texts.values())
