"""The measuring passes. Each runs on its own, so that none disturbs another."""

from adapterbench.experiment import Experiment
from adapterbench.schema.messages import Report
from adapterbench.worker.passes.answers import measure_answer_loss
from adapterbench.worker.passes.bench import Bench, set_up
from adapterbench.worker.passes.energy import measure_energy
from adapterbench.worker.passes.memory import log_memory, measure_memory
from adapterbench.worker.passes.quality import measure_quality
from adapterbench.worker.passes.timing import time_in_lockstep, warm_up


def measure(experiment: Experiment, report: Report) -> None:
    with set_up(experiment, report) as bench:
        run_passes(bench, report)


def run_passes(bench: Bench, report: Report) -> None:
    settings = bench.experiment.settings
    measure_memory(bench.arms, bench.requests, bench.device, report)
    # The memory pass ran every arm on every category, so it was the first warm-up run.
    warm_up(bench, settings.warmup_runs - 1, report)
    time_in_lockstep(bench, report)
    if settings.quality:
        measure_quality(bench, report)
        measure_answer_loss(bench, report)
    if settings.energy != "off":
        measure_energy(bench, report)
    log_memory("benchmark_complete", bench.device, report)
