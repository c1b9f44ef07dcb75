"""`explain`: times the adapter beside its remedies, and only then looks inside it."""

from dataclasses import replace

from adapterbench.experiment import Experiment
from adapterbench.schema.messages import Report
from adapterbench.studies.explain.counting import count_work
from adapterbench.studies.explain.instrumentation import choose_modules
from adapterbench.studies.explain.module_timer import time_modules
from adapterbench.studies.explain.profiling import profile_operators
from adapterbench.studies.explain.remedies import build_remedies
from adapterbench.worker.passes.bench import set_up
from adapterbench.worker.passes.memory import measure_memory
from adapterbench.worker.passes.quality import compare_outputs
from adapterbench.worker.passes.smoke_runs import adapter_arm, plan_for
from adapterbench.worker.passes.timing import time_in_lockstep, warm_up


def explain(experiment: Experiment, report: Report) -> None:
    settings = experiment.settings
    with set_up(experiment, report, may_compile=False) as bench:
        everything = replace(bench, arms=[*bench.arms, *build_remedies(bench, report)])
        measure_memory(everything.arms, bench.requests, bench.device, report)
        warm_up(everything, settings.warmup_runs - 1, report)
        time_in_lockstep(everything, plan_for(everything), report)
        compare_outputs(everything, report)

        pair = replace(bench, arms=[bench.arms[0], adapter_arm(bench)])
        report(modules := choose_modules(pair))
        time_modules(pair, modules.names, report)
        steps = count_work(pair, modules.names, report)
        profile_operators(pair, modules.names, steps, report)
