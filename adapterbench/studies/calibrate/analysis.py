"""What a calibration found."""

from pydantic import Field

from adapterbench.analysis.figures import overhead
from adapterbench.experiment.settings import BenchmarkConfig
from adapterbench.schema.messages import Failure, Measurements
from adapterbench.schema.result import Hardware
from adapterbench.schema.sections import Overhead, Section
from adapterbench.studies.calibrate.recovery import judge, smallest_detectable

_FINE_ENOUGH_PCT = 2.0


class Recovery(Overhead):
    name: str
    planted_pct: float
    passed: bool


class Calibration(Section):
    passed: bool = False
    error: str | None = None
    smallest_detectable_pct: float | None = None
    checks: list[Recovery] = Field(default_factory=list)
    advice: list[str] = Field(default_factory=list)
    generations: int = 0
    model_id: str
    hardware: Hardware


def summarise_calibration(
    settings: BenchmarkConfig, measured: Measurements, failure: Failure | None
) -> Calibration:
    summary = Calibration(model_id=settings.model_id, hardware=measured.hardware)
    if failure:
        summary.error = f"Failed at stage {measured.stage}: {failure.cause}"
        return summary
    checks = judge(measured.generations, measured.planted)
    smallest = smallest_detectable(checks)
    summary.passed = all(check.passed for check in checks)
    summary.smallest_detectable_pct = smallest and round(smallest, 2)
    summary.generations = len(measured.generations)
    summary.checks = [
        Recovery(
            name=check.arm,
            planted_pct=round(check.planted_pct, 3),
            passed=check.passed,
            **dict(overhead(check.recovered)),
        )
        for check in checks
    ]
    summary.advice = [_advice(summary.passed, smallest, settings), *measured.warnings]
    return summary


def _advice(passed: bool, smallest: float | None, settings: BenchmarkConfig) -> str:
    if not passed:
        return (
            "Do not trust intervals from this machine and these settings. Stop other work, raise "
            "warmup_runs, and calibrate again."
        )
    if smallest is None:
        return "There were too few samples to check anything. Raise num_inference_runs."
    if smallest <= _FINE_ENOUGH_PCT:
        return "These settings are fine enough to compare adapters on this machine."
    if settings.pairing == "run":
        return "Use --set pairing=step, which resolves far smaller overheads in the same time."
    return (
        f"To detect {_FINE_ENOUGH_PCT:g}%, sample about {(smallest / _FINE_ENOUGH_PCT) ** 2:.1f} "
        "times as long (num_inference_runs and time_budget_s), or use a quieter machine."
    )
