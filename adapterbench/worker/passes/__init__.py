"""The measuring passes. Each runs on its own, so that none disturbs another."""

from collections.abc import Sequence
from dataclasses import replace

from adapterbench.errors import InputError, NothingToCompare
from adapterbench.experiment import Experiment
from adapterbench.schema.messages import Event, Forecast, Peak, Report
from adapterbench.worker.arms.methods import virtual_tokens
from adapterbench.worker.passes.answers import measure_answers
from adapterbench.worker.passes.bench import Bench, set_up
from adapterbench.worker.passes.counts import count_steps
from adapterbench.worker.passes.energy import measure_energy
from adapterbench.worker.passes.highwater import HighWater
from adapterbench.worker.passes.isolation import load_and_weigh
from adapterbench.worker.passes.memory import log_memory, measure_memory
from adapterbench.worker.passes.quality import measure_quality
from adapterbench.worker.passes.timing import time_in_lockstep, warm_up, warm_up_briefly
from adapterbench.worker.passes.training import measure_training
from adapterbench.worker.timing.turns import in_turns


def measure(experiment: Experiment, report: Report) -> None:
    """Runs every pass. This is the worker's job for a run, for a group and for `compare`."""
    if experiment.trains:
        measure_training(experiment, report)
        return
    loaded, apart = load_and_weigh(experiment, report)
    with set_up(experiment, report, loaded=loaded) as bench:
        _require_equal_work(bench)
        run_passes(bench, apart, report)


def run_passes(bench: Bench, apart: Sequence[Event], report: Report) -> None:
    settings = bench.experiment.settings
    memory_and_warm_up(bench, apart, report)
    like_the_base = count_steps(bench, report)
    time_in_lockstep(bench, report, like_the_base=like_the_base)
    if settings.quality:
        measure_quality(bench, report)
        measure_answers(bench, report)
    if settings.energy != "off":
        measure_energy(bench, report)
    log_memory("benchmark_complete", bench.device, report)


def memory_and_warm_up(bench: Bench, apart: Sequence[Event], report: Report) -> None:
    """Reports each arm's peak memory, and warms the arms up.

    `apart` holds the events from the arms' own processes. Unless it has a peak for every arm, all
    peaks are measured in this process.
    """
    weighed = {event.arm for event in apart if isinstance(event, Peak)}
    if all(arm.name in weighed for arm in bench.arms):
        with HighWater(bench.device) as water:
            warm_up_briefly(bench, report)
        for event in apart:
            if isinstance(event, Peak):
                event = replace(event, process_ram=water.peak.in_mib()[0], alone=True)
            report(event)
    else:
        round_s = measure_memory(bench.arms, bench.requests, bench.device, report)
        report(Forecast(round_s))
    # Either way, that was the first warm-up run.
    warm_up(bench, bench.experiment.settings.warmup_runs - 1, report)


def _require_equal_work(bench: Bench) -> None:
    """Checks that arms which come from several folders are given the same tokens."""
    if not bench.experiment.study_arms:
        return
    if len(bench.arms) == 1:
        raise NothingToCompare("No candidate could be built.")
    for arm in bench.arms:
        if arm.spec.adapter and not bench.workload.reads_alike(arm.spec.adapter):
            raise InputError(
                f"The candidates do different work: the tokenizer or chat template of "
                f"{arm.name} gives the prompts other tokens than another's. Compare them apart."
            )
    cut = any(request.prompt.cut_from_tokens for request in in_turns(bench.requests))
    if bench.experiment.members and cut and any(virtual_tokens(arm.model) for arm in bench.arms):
        raise RuntimeError("one adapter's virtual tokens would shorten the prompts of all")
