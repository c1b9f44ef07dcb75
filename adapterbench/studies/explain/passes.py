"""`explain`: times the adapter beside its remedies, and only then looks inside it."""

from dataclasses import replace

from adapterbench.experiment import Experiment
from adapterbench.schema.messages import Report
from adapterbench.studies.explain.counting import count_work
from adapterbench.studies.explain.instrumentation import choose_modules
from adapterbench.studies.explain.module_timer import time_modules
from adapterbench.studies.explain.profiling import profile_operators
from adapterbench.worker.passes import memory_and_warm_up
from adapterbench.worker.passes.bench import set_up
from adapterbench.worker.passes.isolation import load_and_weigh
from adapterbench.worker.passes.quality import compare_outputs
from adapterbench.worker.passes.timing import time_in_lockstep


def explain(experiment: Experiment, report: Report) -> None:
    loaded, apart = load_and_weigh(experiment, report)
    with set_up(experiment, report, loaded=loaded) as bench:
        memory_and_warm_up(bench, apart, report)
        time_in_lockstep(bench, report)
        compare_outputs(bench, report)

        pair = replace(bench, arms=[bench.arms[0], bench.subject])
        modules = choose_modules(pair)
        report(modules)
        time_modules(pair, modules.names, report)
        outline = count_work(pair, modules.names, report)
        profile_operators(pair, modules.names, outline, report)
