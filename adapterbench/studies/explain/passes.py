"""`explain`: times the adapter beside its remedies, and only then looks inside it."""

from dataclasses import replace

from adapterbench.experiment import Experiment
from adapterbench.schema.messages import Report
from adapterbench.studies.explain.counting import count_work
from adapterbench.studies.explain.instrumentation import choose_modules
from adapterbench.studies.explain.module_timer import time_modules
from adapterbench.studies.explain.profiling import profile_operators
from adapterbench.worker.passes.bench import set_up
from adapterbench.worker.passes.memory import measure_memory
from adapterbench.worker.passes.quality import compare_outputs
from adapterbench.worker.passes.timing import time_in_lockstep, warm_up


def explain(experiment: Experiment, report: Report) -> None:
    with set_up(experiment, report) as bench:
        measure_memory(bench.arms, bench.requests, bench.device, report)
        warm_up(bench, experiment.settings.warmup_runs - 1, report)
        time_in_lockstep(bench, report)
        compare_outputs(bench, report)

        pair = replace(bench, arms=[bench.arms[0], bench.subject])
        report(modules := choose_modules(pair))
        time_modules(pair, modules.names, report)
        steps = count_work(pair, modules.names, report)
        profile_operators(pair, modules.names, steps, report)
