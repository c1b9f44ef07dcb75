"""What a calibration found."""

from adapterbench.experiment import Experiment
from adapterbench.experiment.settings import BenchmarkConfig
from adapterbench.schema.calibration import Calibration
from adapterbench.schema.messages import Measurements
from adapterbench.schema.result import Result
from adapterbench.studies.calibrate.recovery import Planted, judge

_FINE_ENOUGH_PCT = 2.0


def analyse(experiment: Experiment, measured: Measurements, result: Result) -> None:
    settings = experiment.settings
    summary = Calibration(model_id=settings.model_id, hardware=measured.hardware)
    result.calibration = summary
    if error := result.run_info.error:
        summary.error = f"Failed at stage {measured.stage}: {error}"
        return
    planted = {event.arm: event.costs for event in measured.of_kind(Planted)}
    checks, smallest = judge(measured.generations, planted)

    summary.passed = all(check.passed for check in checks)
    summary.smallest_detectable_pct = None if smallest is None else round(smallest, 2)
    summary.generations = len(measured.generations)
    summary.checks = checks
    summary.advice = [_advice(summary.passed, smallest, settings), *measured.warnings]


def _advice(passed: bool, smallest: float | None, settings: BenchmarkConfig) -> str:
    if smallest is None:
        return "Cannot tell: there were too few samples for an interval. Raise num_inference_runs."
    if not passed:
        return (
            "Do not trust intervals from this machine and these settings. Stop other work, raise "
            "warmup_runs, and calibrate again."
        )

    if smallest <= _FINE_ENOUGH_PCT:
        return "These settings are fine enough to compare adapters on this machine."
    if settings.pairing == "run":
        return "Use --set pairing=step, which resolves far smaller overheads in the same time."
    return (
        f"To detect {_FINE_ENOUGH_PCT:g}%, sample about {(smallest / _FINE_ENOUGH_PCT) ** 2:.1f} "
        "times as long (num_inference_runs and time_budget_s), or use a quieter machine."
    )
