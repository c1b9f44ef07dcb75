"""The section that `calibrate` adds to a result."""

from adapterbench.schema.run import Hardware
from adapterbench.schema.sections import BetweenRuns, Overhead, Section


class Recovery(Overhead):
    name: str
    planted_pct: float
    passed: bool


class Calibration(Section):
    passed: bool = False
    error: str | None = None
    smallest_detectable_pct: float | None = None
    checks: list[Recovery] = []
    advice: list[str] = []
    between_runs: BetweenRuns | None = None
    generations: int = 0
    model_id: str
    hardware: Hardware
