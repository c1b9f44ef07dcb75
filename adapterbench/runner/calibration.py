"""Runs a calibration in a worker, and says what this machine can resolve."""

from dataclasses import replace

from adapterbench.errors import InputError
from adapterbench.experiment import Experiment
from adapterbench.runner.lock import device_lock
from adapterbench.runner.signals import Cancellation
from adapterbench.runner.supervisor import supervise
from adapterbench.schema.messages import Event, Measurements, Progress, Report
from adapterbench.studies.calibrate.analysis import Calibration, summarise_calibration
from adapterbench.studies.calibrate.recovery import SHAPES, SIZES_PCT


def run_calibration(experiment: Experiment, progress: Report, verbose: bool) -> Calibration:
    measured = Measurements()

    def report(event: Event) -> None:
        measured.add(event)
        progress(event)

    controls = _with_controls(experiment)
    device = experiment.settings.device
    with Cancellation() as cancellation, cancellation.allowed(), device_lock(device, report):
        report(Progress("start"))
        job = "adapterbench.studies.calibrate.passes:calibrate"
        failure = supervise(job, controls, report, verbose, controls.settings.timeout_s)
    if failure and failure.bad_input:
        raise InputError(failure.cause)
    return summarise_calibration(experiment.settings, measured, failure)


def _with_controls(experiment: Experiment) -> Experiment:
    """There are more arms than in the experiment, so the budget grows to give each as many runs."""
    settings = experiment.settings
    scale = (2 + len(SHAPES) * len(SIZES_PCT)) / (1 + len(settings.arms))
    changes = {
        "arms": ["control"],
        "time_budget_s": settings.time_budget_s and settings.time_budget_s * scale,
        "timeout_s": settings.timeout_s and settings.timeout_s * scale,
    }
    return replace(experiment, adapter=None, settings=settings.model_copy(update=changes))
