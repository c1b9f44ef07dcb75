"""What a worker reports as it goes. Sent one by one, so a fault loses nothing measured before."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from adapterbench.schema.result import (
    Compilation,
    Consumption,
    Energy,
    Hardware,
    MemoryLog,
    ModelInfo,
    Prompt,
    Quality,
    Stage,
)
from adapterbench.stats.samples import Generation
from adapterbench.studies.explain.events import StudyEvent

StopReason = Literal["num_inference_runs", "precision_pct", "time_budget_s"]


@dataclass(frozen=True)
class Progress:
    stage: str
    seconds_left: float | None = None


@dataclass(frozen=True)
class Note:
    """A warning for the result, with advice."""

    text: str


@dataclass(frozen=True)
class Skipped:
    arm: str
    reason: str


@dataclass(frozen=True)
class Prompts:
    by_category: dict[str, list[Prompt]]


@dataclass(frozen=True)
class Load:
    """What one run of a category does, in its task's unit."""

    delivers: float
    volumes: dict[str, float]
    """By stage."""
    params: dict[str, Any]


@dataclass(frozen=True)
class Work:
    """What the figures need to know of a task."""

    unit: str = "tokens"
    stages: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The phases that make up each."""
    by_category: dict[str, Load] = field(default_factory=dict)


@dataclass(frozen=True)
class Staged:
    """A stage before the runs."""

    name: str
    stage: Stage


@dataclass(frozen=True)
class EnergyMeasured:
    energy: Energy
    by_stage: dict[str, Consumption] = field(default_factory=dict)


@dataclass(frozen=True)
class Peak:
    """MiB that one arm needs for one category, and what the process held with all arms loaded."""

    arm: str
    category: str
    ram: float
    process_ram: float
    allocated: float | None
    reserved: float | None
    by_phase: dict[str, tuple[float, float | None]] = field(default_factory=dict)
    """RAM and accelerator memory."""


@dataclass(frozen=True)
class SizeMeasured:
    arm: str
    size_bytes: int


@dataclass(frozen=True)
class Compiled:
    arm: str
    compilation: Compilation


@dataclass(frozen=True)
class Scored:
    by_arm: dict[str, Quality]


@dataclass(frozen=True)
class GenerationTimed:
    generation: Generation
    outputs: dict[str, str] | None
    """What each arm produced; sent with a prompt's first run only."""


@dataclass(frozen=True)
class Planted:
    """A calibration arm's known cost: seconds, by category and then by step."""

    arm: str
    costs: dict[str, dict[int, float]]


@dataclass(frozen=True)
class Stopped:
    reason: StopReason


@dataclass(frozen=True)
class Failure:
    cause: str
    bad_input: bool = False


Event = (
    Progress
    | Note
    | Skipped
    | Prompts
    | Work
    | Staged
    | EnergyMeasured
    | Peak
    | SizeMeasured
    | Compiled
    | Scored
    | GenerationTimed
    | Planted
    | Stopped
    | Hardware
    | MemoryLog
    | ModelInfo
    | StudyEvent
)
Report = Callable[[Event], None]


@dataclass
class Measurements:
    """All events so far."""

    stage: str = "start"
    hardware: Hardware = field(default_factory=Hardware)
    model: ModelInfo = field(default_factory=ModelInfo)
    prompts: dict[str, list[Prompt]] = field(default_factory=dict)
    work: Work = field(default_factory=Work)
    stages: dict[str, Stage] = field(default_factory=dict)
    energy: EnergyMeasured | None = None
    skipped: dict[str, str] = field(default_factory=dict)
    memory_logs: list[MemoryLog] = field(default_factory=list)
    peaks: list[Peak] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)
    compilations: dict[str, Compilation] = field(default_factory=dict)
    quality: dict[str, Quality] | None = None
    generations: list[Generation] = field(default_factory=list)
    outputs: dict[tuple[str, int], dict[str, str]] = field(default_factory=dict)
    planted: dict[str, dict[str, dict[int, float]]] = field(default_factory=dict)
    study_events: list[StudyEvent] = field(default_factory=list)
    stopped_by: StopReason | None = None
    warnings: list[str] = field(default_factory=list)

    def add(self, event: Event) -> None:
        match event:
            case Progress():
                self.stage = event.stage
            case Note() if event.text not in self.warnings:
                self.warnings.append(event.text)
            case Skipped():
                self.skipped[event.arm] = event.reason
            case Prompts():
                self.prompts = event.by_category
            case Work():
                self.work = event
            case Staged():
                self.stages[event.name] = event.stage
            case EnergyMeasured():
                self.energy = event
            case Peak():
                self.peaks.append(event)
            case SizeMeasured():
                self.sizes[event.arm] = event.size_bytes
            case Compiled():
                self.compilations[event.arm] = event.compilation
            case Scored():
                self.quality = event.by_arm
            case GenerationTimed(generation, outputs):
                self.generations.append(generation)
                if outputs:
                    self.outputs[generation.category, generation.prompt] = outputs
            case Planted():
                self.planted[event.arm] = event.costs
            case Stopped():
                self.stopped_by = event.reason
            case Hardware():
                self.hardware = event
            case MemoryLog():
                self.memory_logs.append(event)
            case ModelInfo():
                self.model = event
            case StudyEvent():
                self.study_events.append(event)
