"""The measuring passes. Each runs on its own, so that none disturbs another."""

from collections.abc import Sequence
from dataclasses import replace

from adapterbench.experiment import Experiment
from adapterbench.schema.messages import Event, Peak, Report
from adapterbench.worker.passes.answers import measure_answer_loss
from adapterbench.worker.passes.bench import Bench, set_up
from adapterbench.worker.passes.counts import count_steps
from adapterbench.worker.passes.energy import measure_energy
from adapterbench.worker.passes.highwater import HighWater
from adapterbench.worker.passes.isolation import load_and_weigh
from adapterbench.worker.passes.memory import log_memory, measure_memory
from adapterbench.worker.passes.quality import measure_quality
from adapterbench.worker.passes.timing import time_by_roster, warm_up, warm_up_briefly


def measure(experiment: Experiment, report: Report) -> None:
    if experiment.settings.served:
        from adapterbench.worker.passes.served import measure_in_server

        measure_in_server(experiment, report)
        return
    loaded, apart = load_and_weigh(experiment, report)
    with set_up(experiment, report, loaded=loaded) as bench:
        run_passes(bench, apart, report)


def run_passes(bench: Bench, apart: Sequence[Event], report: Report) -> None:
    settings = bench.experiment.settings
    memory_and_warm_up(bench, apart, report)
    time_by_roster(bench, count_steps(bench, report), report)
    if settings.quality:
        measure_quality(bench, report)
        measure_answer_loss(bench, report)
    if settings.energy != "off":
        measure_energy(bench, report)
    log_memory("benchmark_complete", bench.device, report)


def memory_and_warm_up(bench: Bench, apart: Sequence[Event], report: Report) -> None:
    """Where the arms had no processes of their own, their peaks are found in this one."""
    if {arm.name for arm in bench.arms} <= {peak.arm for peak in apart if isinstance(peak, Peak)}:
        with HighWater(bench.device) as water:
            warm_up_briefly(bench, report)
        for event in apart:
            if isinstance(event, Peak):
                event = replace(event, process_ram=water.peak.in_mib()[0], alone=True)
            report(event)
    else:
        measure_memory(bench.arms, bench.requests, bench.device, report)
    # Either way, that was the first warm-up run.
    warm_up(bench, bench.experiment.settings.warmup_runs - 1, report)
