"""Repeats an ordinary timing in fresh processes, and keeps the scatter between them."""

from dataclasses import replace

from adapterbench.comparison.figures import estimate_of
from adapterbench.errors import InputError
from adapterbench.experiment import Experiment
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.arms import ADAPTER
from adapterbench.runner import run_experiment
from adapterbench.runner.saving import Outcome
from adapterbench.schema.messages import Report
from adapterbench.schema.sections import BetweenRuns
from adapterbench.stats.between_runs import measured_allowance
from adapterbench.stats.estimate import Estimate
from adapterbench.storage.allowances import save_allowance

_JOB = "adapterbench.studies.calibrate.passes:one_fresh_run"
# DoRA's overhead is large, which reveals the part of the scatter that grows with the overhead.
_DORA = AdapterSpec(
    source="calibrate", config={"peft_type": "LORA", "use_dora": True}, weights=None
)


def measure_scatter(
    experiment: Experiment, outcome: Outcome, progress: Report, verbose: bool
) -> Outcome:
    """Does the fresh runs of `--processes`, and saves their scatter for later runs to allow for."""
    calibration = outcome.result.calibration
    given = experiment.options["given"]
    if calibration is None or calibration.error or not experiment.options["processes"]:
        return outcome
    repeated = replace(given, adapter=given.adapter or _DORA).changed(arms=["control", ADAPTER])
    estimates: dict[str, list[Estimate]] = {name: [] for name in repeated.settings.arms}
    for _ in range(experiment.options["processes"]):
        run = run_experiment(repeated, progress, verbose, _JOB, save=False)
        if run.interrupted:
            raise KeyboardInterrupt
        for name, so_far in estimates.items():
            if (estimate := estimate_of(run.result, name)) is None:
                why = run.result.run_info.error or "too few samples. Raise num_inference_runs."
                calibration.passed = False
                calibration.advice[0] = f"A fresh run gave no interval: {why}"
                return outcome
            so_far.append(estimate)
    allowance = measured_allowance(*estimates.values())
    calibration.between_runs = BetweenRuns(**allowance._asdict())
    try:
        save_allowance(calibration.hardware, allowance)
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}. Set ADAPTERBENCH_CACHE.") from error
    return outcome
